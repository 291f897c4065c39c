//! Servers and data for the tests of datasets whose labels the server reads.

use std::{fs, path::Path, process::Command};

use super::{Server, Site, Value, json, with};

const READS_THE_INDEX: &str = r#"
family = "bundled"
actions = ["train", "evaluate", "export", "inference"]
keys = { epochs = "train.num_epochs" }

[for.all]
parameters = { device = "auto", "train.num_epochs" = 2 }

[for."train evaluate".fill]
"dataset.train" = [{ dir = "{train}", index = "{train.index}" }]
"dataset.eval" = { dir = "{eval}", index = "{eval.index}" }

[for."evaluate export inference"]
follows = ["train", "export"]
inherits = ["device"]
fill = { checkpoint = "{checkpoint}" }

[for.inference.fill]
"dataset.inference" = { dir = "{inference}", index = "{inference.index}" }
"#;

/// A server whose bundled trainers are `tests/stand-ins/bundled-python`. Its cues are files in the test's own folder.
pub async fn with_stand_in_trainers(config: &str) -> Server {
    let site = Site::new(&format!("catalog_dir = 'catalog'\n{config}")).await;
    fs::create_dir_all(site.path("catalog/bundled")).unwrap();
    for (name, kind) in [
        ("classification_timm", "image_classification"),
        ("detection_torch", "object_detection"),
        ("segmentation_torch", "semantic_segmentation"),
    ] {
        let text = format!("dataset_type = '{kind}'\n{READS_THE_INDEX}");
        fs::write(site.path(&format!("catalog/bundled/{name}.toml")), text).unwrap();
    }
    let stand_in = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stand-ins/bundled-python");
    let (cues, stand_in) = (site.path(""), stand_in.display());
    site.install("trainer", &format!("#!/bin/sh\nSTAND_IN_CUES='{}' exec '{stand_in}' \"$@\"\n", cues.display()));
    let python = site.path("bin/trainer");
    site.env("TAOD_PYTHON", python.display()).start().await
}

impl Server {
    /// Writes `taod example` into the test's own folder.
    pub fn example(&self, folder: &str, task: &str, images: u32) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_taod"));
        command.arg("example").arg(self.site.path(folder)).args(["--task", task, "--images", &images.to_string()]);
        assert!(command.env_clear().output().unwrap().status.success());
    }

    /// Of a folder in the test's own. It has format `auto` unless `fields` say otherwise.
    pub async fn dataset_of(&self, folder: &str, fields: Value) -> Value {
        let mut archive = tar::Builder::new(Vec::new());
        archive.append_dir_all("set", self.site.path(folder)).unwrap();
        self.dataset(with(json!({"format": "auto"}), fields), archive.into_inner().unwrap()).await["id"].clone()
    }

    pub fn rename(&self, from: &str, to: &str) {
        fs::create_dir_all(self.site.path(to).parent().unwrap()).unwrap();
        fs::rename(self.site.path(from), self.site.path(to)).unwrap();
    }
}
