//! Servers and data for the tests of datasets whose labels the server reads.

use std::{fs, path::Path, process::Command};

use super::{Server, Site, Value, json, with};

/// A server whose bundled trainers are `tests/stand-ins/bundled-python`. Its cues are files in the test's own folder.
pub async fn with_stand_in_trainers(config: &str) -> Server {
    let site = Site::new(config).await;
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
