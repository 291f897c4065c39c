//! Logs, file lists and downloads.

use super::*;

#[tokio::test]
async fn an_archive_has_the_advertised_size_and_can_be_fetched_in_ranges() {
    let server = Server::start().await;
    let (model, job) = trained(&server).await;
    let (old, new) = (Tao::user(&server).await, Tao::users(&server).await);
    let path = format!("model/{model}/job/{job}/download");
    let whole = old.get(&path).await.body;
    assert_eq!(old.send(Method::HEAD, &path, Value::Null).await.header("content-length"), whole.len().to_string());
    let rest =
        Reply::to(server.request(Method::GET, &format!("{}/{path}", old.base)).header("range", "bytes=1000-")).await;
    assert!(rest.status == 206 && rest.body == whole[1000..]);
    for name in ["train/model_epoch_002.pth", "logs_from_toolkit.txt"] {
        assert!(names_in(&whole).contains(&format!("{job}/{name}")), "{:?}", names_in(&whole));
    }

    let path = format!("experiments/{model}/jobs/{job}");
    let size = &new.get(&path).await.json()["job_tar_stats"]["file_size"];
    assert_eq!(*size, new.get(&format!("{path}:download")).await.body.len());
}

#[tokio::test]
async fn chosen_files_come_raw_or_in_an_archive_and_only_from_the_job() {
    let server = Server::start().await;
    let (model, job) = trained(&server).await;
    let tao = Tao::user(&server).await;
    let path = format!("model/{model}/job/{job}");
    let listed = tao.get(&format!("{path}/list_files?retrieve_logs=True&retrieve_specs=true")).await.json();
    for name in [
        format!("{job}/train"),
        format!("{job}/train/status.json"),
        format!("logs/{job}.txt"),
        format!("specs/{job}.json"),
    ] {
        assert!(listed.as_array().unwrap().contains(&json!(name)), "{name} in {listed}");
    }

    let some = async |query: &str| tao.get(&format!("{path}/download_selective_files?{query}")).await;
    let first = format!("{job}/train/model_epoch_001.pth");
    assert_eq!(some(&format!("file_lists={first}&tar_files=False")).await.text(), "classification_pyt train epoch 1\n");
    assert_eq!(
        some(&format!("file_lists=specs/{job}.json&tar_files=False")).await.json()["train"]["train_config"]["runner"]["max_epochs"],
        2
    );
    let both = some(&format!("file_lists={first}&file_lists=logs/{job}.txt&best_model=True")).await;
    assert_eq!(names_in(&both.body), [first.clone(), first.replace("001.", "002."), format!("logs/{job}.txt")]);
    assert!(names_in(&some(&format!("file_lists={job}/train")).await.body).contains(&first));
    some("best_model=False").await.refused(400, &["`file_lists`"]);
    for outside in ["../../../../../../taod.toml", &format!("{job}/../{job}/train")] {
        some(&format!("file_lists={outside}")).await.refused(404, &["list_files"]);
    }
}

#[tokio::test]
async fn every_ended_job_has_a_log_with_the_marker_that_its_dialect_waits_for() {
    let server = Server::start().await;
    let (user, orgs, v2) = (Tao::user(&server).await, Tao::orgs(&server), Tao::v2(&server));
    let done = server.run(script("printf 'no newline'")).await;
    let failed = server.ended(&server.submit(script("exit 3")).await).await;
    let never_started = server.ended(&server.submit(with(script("true"), json!({"after": failed["id"]}))).await).await;

    for (job, marker) in [(&done, "Done EOF"), (&failed, "Error EOF"), (&never_started, "Error EOF")] {
        let job = id(job);
        let query = format!("download_selective_files?tar_files=False&file_lists=logs/{job}.txt");
        assert!(
            user.get(&format!("model/all/job/{job}/{query}")).await.text().ends_with(&format!("\n{marker}\nEOF\n"))
        );

        let path = format!("experiments/all/jobs/{job}");
        let alias = format!("../logs/{job}.txt");
        assert!(orgs.get(&format!("{path}:list_files?retrieve_logs=True")).await.text().contains(&alias));
        let log = orgs.get(&format!("{path}:download_selective_files?tar_files=False&file_lists={alias}")).await.text();
        assert!(log.ends_with(&format!("\n{marker}\n")), "{log}");
        assert_eq!(orgs.get(&format!("{path}/logs")).await.text(), log);
    }
    assert_eq!(v2.get(&format!("jobs/{}:logs", id(&done))).await.text(), "no newline");
    assert!(v2.get(&format!("jobs/{}:logs", id(&never_started))).await.text().contains("parent-failed"));
    let archive = v2.get(&format!("jobs/{}:download", id(&never_started))).await;
    assert_eq!(names_in(&archive.body), [format!("{}/logs_from_toolkit.txt", id(&never_started))]);
}

#[tokio::test]
async fn the_best_model_that_is_downloaded_is_the_one_that_a_later_job_gets() {
    let server = Server::start().await;
    let archive = tar_gz(&[("images/1.png", "1"), ("annotations.json", "{}")]);
    let data = server.dataset(json!({"type": "object_detection", "format": "coco"}), archive).await["id"].clone();
    // This release numbers its checkpoints from 0, and its epochs from 1.
    let fields = json!({"network": "dino", "release": "5.5", "train_datasets": [data], "eval_dataset": data});
    let model = server.post("models", with(fields, json!({"metric": "val_loss"}))).await.json()["id"].clone();
    let job = server.run(json!({"model": model, "action": "train", "spec": {"train": {"num_epochs": 3}}})).await;
    let child = server.run(json!({"model": model, "action": "evaluate", "after": job["id"]})).await;
    let path = format!("experiments/{}/jobs/{}:download_selective_files?best_model=True", id(&model), id(&job));
    let best = names_in(&Tao::orgs(&server).get(&path).await.body).remove(0);
    assert!(best.ends_with("_002.pth") && server.log(&child).await.contains(&best), "{best}");
}
