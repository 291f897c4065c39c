//! Which checkpoint a training resumes from.

use std::{
    fs,
    io::{Cursor, Write},
    path::PathBuf,
    time::{Duration, SystemTime},
};

use crate::support::*;

const KEY: &str = "resume_training_checkpoint_path";

/// A training whose program does nothing, so that the test can leave its checkpoints.
struct Training {
    server: Server,
    job: Value,
    folder: PathBuf,
    clock: SystemTime,
}

impl Training {
    async fn start(spec: Value) -> Self {
        let server = Server::start().await;
        server.site.install("classification_pyt", "#!/bin/sh\nmkdir -p train; echo 'Execution status: PASS'");
        let model = server.classification_model(json!({"release": "6.26.3"})).await;
        let job = server.run(json!({"model": model["id"], "action": "train", "spec": spec})).await;
        let folder = format!("data/users/{}/models/{}/{}", server.user_id().await, id(&model), id(&job));
        Self { folder: server.site.path(&folder), server, job, clock: SystemTime::now() }
    }

    fn save(&mut self, epoch: u32, bytes: &[u8]) {
        let mut file = fs::File::create(self.checkpoint(epoch)).unwrap();
        file.write_all(bytes).unwrap();
        self.clock += Duration::from_secs(1);
        file.set_modified(self.clock).unwrap();
    }

    fn checkpoint(&self, epoch: u32) -> PathBuf {
        self.folder.join(format!("train/model_epoch_{epoch:03}.pth"))
    }

    async fn ask(&self, named: Option<&str>) -> Reply {
        let body = named.map_or(json!({}), |named| json!({"spec": {"train": {KEY: named}}}));
        self.server.post(&format!("jobs/{}/resume", id(&self.job)), body).await
    }

    /// The checkpoint that the trainer is given.
    async fn resume(&self, named: Option<&str>) -> PathBuf {
        self.ask(named).await.json();
        self.server.reaches(&self.job, "succeeded").await;
        let spec: Value = serde_saphyr::from_str(&fs::read_to_string(self.folder.join("spec.yaml")).unwrap()).unwrap();
        spec["train"][KEY].as_str().unwrap_or_default().into()
    }
}

/// A zip file, as `torch.save` writes.
fn checkpoint(tensors: u32) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for tensor in 0..tensors {
        zip.start_file(format!("archive/data/{tensor}"), zip::write::SimpleFileOptions::default()).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

#[tokio::test]
async fn a_resume_goes_back_to_the_newest_whole_checkpoint() {
    let mut training = Training::start(json!({})).await;
    let (whole, encrypted) = (checkpoint(3), [7; 5000]);
    training.save(1, &whole[..100]);
    assert_eq!(training.resume(None).await, PathBuf::new());
    let cases: [(&[u8], &[u8]); 4] =
        [(&whole, &whole[..200]), (&whole, &[]), (&whole, &checkpoint(2)), (&encrypted, &encrypted[..4096])];
    for (whole, cut) in cases {
        training.save(1, whole);
        training.save(2, cut);
        let latest = training.folder.join("train/classifier_model_latest.pth");
        std::os::unix::fs::symlink(training.checkpoint(2), &latest).unwrap();
        assert_eq!(training.resume(None).await, training.checkpoint(1));
        // A trainer that looks for itself must not find it either.
        assert!(!training.checkpoint(2).exists() && !latest.is_symlink());
        assert_eq!(fs::read(training.checkpoint(2).with_extension("pth.incomplete")).unwrap(), cut);
    }
    training.save(2, &encrypted);
    assert_eq!(training.resume(None).await, training.checkpoint(2));
}

#[tokio::test]
async fn a_checkpoint_that_a_resume_names_holds_until_the_job_has_saved_another() {
    let mut training = Training::start(json!({"train": {KEY: "/elsewhere/start.pth"}})).await;
    for epoch in 1..=5 {
        training.save(epoch, &checkpoint(3));
    }
    // What it first started from is no new choice.
    assert_eq!(training.resume(Some("/elsewhere/start.pth")).await, training.checkpoint(5));
    training.ask(Some("train/model_epoch_009.pth")).await.refused(400, &[KEY, "model_epoch_009.pth"]);
    assert_eq!(training.resume(Some("train/model_epoch_001.pth")).await, training.checkpoint(1));
    assert_eq!(training.resume(None).await, training.checkpoint(1));
    training.save(2, &checkpoint(3));
    assert_eq!(training.resume(None).await, training.checkpoint(2));
    assert_eq!(training.resume(Some("/elsewhere/other.pth")).await, PathBuf::from("/elsewhere/other.pth"));
    assert_eq!(training.resume(Some("")).await, training.checkpoint(5));
}

#[tokio::test]
async fn a_later_job_is_not_given_a_half_written_checkpoint() {
    let mut training = Training::start(json!({})).await;
    training.save(1, &checkpoint(3));
    training.save(2, &checkpoint(3)[..200]);
    let Training { server, job, .. } = &training;
    let child = server.run(json!({"model": job["model"], "action": "evaluate", "after": job["id"]})).await;
    assert!(server.get(&format!("jobs/{}/files/spec.yaml", id(&child))).await.text().contains("model_epoch_001.pth"));
}
