//! Jobs that a stalled server created too late. They can never run, but their pods would hold GPUs for ever.
//!
//! They are told by the data folder alone, never by a list of live attempts, which may itself be out of date.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    client::Client,
    manifest::{ATTEMPT_DIR_ANNOTATION, VOLUME_ANNOTATION},
    objects::{Job, Metadata},
    records,
};
use crate::domain::time::Timestamp;

/// NFS may go on denying for a minute that a new folder exists.
const FOLDER_DELAY: Duration = Duration::from_secs(120);

pub async fn remove(client: &Client, mut jobs: Vec<Job>, volume: String, data_dir: PathBuf) {
    let strays = tokio::task::spawn_blocking(move || {
        jobs.retain(|job| is_stray(&job.metadata, &volume, &data_dir, Timestamp::now()));
        jobs
    });
    for Job { metadata, .. } in strays.await.unwrap_or_default() {
        if let Err(error) = client.delete_job(&metadata.name, &metadata.uid).await {
            tracing::warn!(job = metadata.name, %error, "cannot delete a stray Kubernetes Job");
        }
    }
}

fn is_stray(job: &Metadata, volume: &str, data_dir: &Path, now: Timestamp) -> bool {
    // A copy restored from a backup has the installation's id, but another volume.
    let on_our_volume = job.annotations.get(VOLUME_ANNOTATION).is_some_and(|theirs| theirs == volume);
    let Some(dir) = job.annotations.get(ATTEMPT_DIR_ANNOTATION).filter(|_| on_our_volume) else { return false };
    match records::read_claim(&data_dir.join(dir)) {
        Ok(Some(claim)) => !claim.is_held_by(&job.uid),
        Ok(None) => {
            let is_mounted = Path::new(dir).iter().next().is_some_and(|top| data_dir.join(top).is_dir());
            let is_deleted = is_mounted && matches!(data_dir.join(dir).try_exists(), Ok(false));
            is_deleted && job.creation_timestamp.is_some_and(|at| now.since(at) > FOLDER_DELAY)
        }
        Err(_) => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_folder_counts_only_on_our_own_mounted_volume_and_after_a_while() {
        let data = tempfile::tempdir().unwrap();
        let annotations = [(VOLUME_ANNOTATION.into(), "ours".into()), (ATTEMPT_DIR_ANNOTATION.into(), "jobs/1".into())];
        let job =
            Metadata { annotations: annotations.into(), creation_timestamp: Some(Timestamp(0)), ..Default::default() };
        let later = Timestamp(1) + FOLDER_DELAY;
        assert!(!is_stray(&job, "ours", data.path(), later));
        std::fs::create_dir(data.path().join("jobs")).unwrap();
        assert!(is_stray(&job, "ours", data.path(), later));
        assert!(!is_stray(&job, "ours", data.path(), Timestamp(1)));
        assert!(!is_stray(&job, "a-copy", data.path(), later));
        std::fs::create_dir(data.path().join("jobs/1")).unwrap();
        assert!(!is_stray(&job, "ours", data.path(), later));
    }
}
