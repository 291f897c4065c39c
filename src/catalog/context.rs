//! Everything that a launch depends on, gathered by the caller so that building one needs no I/O.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::domain::{
    program::GpuView,
    resources::{Device, Resources},
};

#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// As `prepare` returned it.
    pub spec: &'a Value,
    /// The keys of `spec` that follow from the data, and that the user did not choose.
    pub unchosen: &'a [String],
    pub spec_text: Option<&'a str>,
    pub resources: &'a Resources,
    pub gpu_view: GpuView,
    /// Empty until the job is placed, and wherever the backend picks them.
    pub devices: &'a [Device],
    pub encryption_key: &'a str,
    /// What the best checkpoint is chosen by, if not the network's main metric.
    pub metric: Option<&'a str>,
    /// A checkpoint among these makes a training resume.
    pub results: &'a Files,
    /// The parent first, then its parent, and so on.
    pub ancestors: &'a [Ancestor],
    /// The ancestors may have no files yet, so a likely name stands in for one that is missing.
    pub ancestors_pending: bool,
    pub pretrained: &'a [Weights],
    pub datasets: &'a [DatasetInput],
    pub trainer_dir: &'a Path,
    /// A ready interpreter for the bundled trainer.
    pub python: Option<&'a str>,
    /// The site's own arguments for an `mpirun` that a trainer starts.
    pub mpirun_args: &'a [String],
}

/// A folder and its files at any depth, by relative name.
#[derive(Clone, Debug, Default)]
pub struct Files {
    pub dir: PathBuf,
    pub names: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Ancestor {
    pub action: String,
    pub files: Files,
    pub spec: Value,
    /// The epoch to take, as the job's progress numbers them. `None` takes the latest.
    pub epoch: Option<u32>,
}

/// A pretrained model. It has no names until it has been fetched.
#[derive(Clone, Debug)]
pub struct Weights {
    pub files: Files,
    pub is_backbone: bool,
}

#[derive(Clone, Debug)]
pub struct DatasetInput {
    pub role: Role,
    /// As messages name it.
    pub label: String,
    pub format: String,
    pub dir: PathBuf,
    /// Where the dataset's own actions write.
    pub derived: PathBuf,
    /// They have written there, or are about to.
    pub is_converted: bool,
    /// From [`super::layout::entries`]. Empty while the data is still arriving.
    pub entries: Vec<String>,
    /// From [`super::layout::clean_class_list`].
    pub clean_classes: Option<String>,
    /// The file of its labels, if they have been read.
    pub index: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Train,
    Eval,
    Inference,
    Calibration,
    /// The dataset that a dataset's action works on.
    Own,
}

impl Role {
    pub(super) const ALL: [Self; 5] = [Self::Train, Self::Eval, Self::Inference, Self::Calibration, Self::Own];

    /// Its name in a template.
    pub(super) fn source(self) -> &'static str {
        match self {
            Self::Train => "train",
            Self::Eval => "eval",
            Self::Inference => "inference",
            Self::Calibration => "calibration",
            Self::Own => "dataset",
        }
    }
}

/// The model's field that holds it.
impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Train => "train_datasets",
            Self::Eval => "eval_dataset",
            Self::Inference => "inference_dataset",
            Self::Calibration => "calibration_dataset",
            Self::Own => "dataset",
        })
    }
}

impl Files {
    pub(super) fn path(&self, name: &str) -> String {
        self.dir.join(name).to_string_lossy().into_owned()
    }
}
