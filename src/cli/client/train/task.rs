//! The three things that `taod train` can teach a model.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Task {
    #[value(alias = "image_classification")]
    Classification,
    #[value(alias = "object_detection")]
    Detection,
    #[value(alias = "semantic_segmentation")]
    Segmentation,
}

impl Task {
    pub fn of_type(dataset_type: &str) -> Option<Self> {
        clap::ValueEnum::from_str(dataset_type, false).ok()
    }

    pub fn dataset_type(self) -> &'static str {
        match self {
            Self::Classification => "image_classification",
            Self::Detection => "object_detection",
            Self::Segmentation => "semantic_segmentation",
        }
    }

    pub fn bundled_network(self) -> &'static str {
        match self {
            Self::Classification => "classification_timm",
            Self::Detection => "detection_torch",
            Self::Segmentation => "segmentation_torch",
        }
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Classification => "classification",
            Self::Detection => "detection",
            Self::Segmentation => "segmentation",
        })
    }
}
