//! Submitting, reading and steering jobs.

use super::*;

#[tokio::test]
async fn each_action_of_a_chain_follows_the_latest_one_that_it_can() {
    let server = Server::start().await;
    let tao = Tao::user(&server).await;
    let model = format!("model/{}", id(&server.classification_model(json!({})).await));
    let actions = ["train", "evaluate", "export", "convert", "inference"];
    let ids =
        tao.post(&format!("{model}/job"), json!({"job": null, "actions": actions, "specs": epochs(2)})).await.json();
    for (index, parent) in [&Value::Null, &ids[0], &ids[0], &ids[2], &ids[3]].into_iter().enumerate() {
        server.reaches(&ids[index], "succeeded").await;
        let job = tao.get(&format!("{model}/job/{}", id(&ids[index]))).await.json();
        assert_eq!((&job["parent_id"], &job["status"]), (parent, &json!("Done")));
    }
    assert_eq!(tao.get(&format!("{model}/specs/train")).await.json(), epochs(2));

    let result = &tao.get(&format!("{model}/job/{}", id(&ids[0]))).await.json()["result"];
    assert_eq!((&result["epoch"], &result["detailed_status"]["status"]), (&json!(2), &json!("SUCCESS")));
    let loss = &result["graphical"][0];
    assert!(loss["metric"] == "loss" && loss["values"]["2"].as_f64() < loss["values"]["1"].as_f64(), "{loss}");
    let shown = tao.get(&model).await.json();
    assert_eq!(shown["checkpoint_epoch_number"][format!("best_model_{}", id(&ids[0]))], 2);
    assert_eq!(shown["jobs"].as_array().unwrap().len(), 5);
    let page = tao.get(&format!("{model}/job?size=2")).await;
    assert_eq!((page.json().as_array().unwrap().len(), page.header("x-pagination-total")), (2, "5"));
}

#[tokio::test]
async fn a_chain_that_cannot_run_is_refused_whole_with_the_reason() {
    let server = Server::start().await;
    let tao = Tao::user(&server).await;
    let jobs = format!("model/{}/job", id(&server.classification_model(json!({})).await));
    tao.post(&jobs, json!({"actions": ["train", "gen_trt_engine"]})).await.refused(400, &["export"]);
    tao.post(&jobs, json!({"actions": ["train"], "specs": {"gpus": 3}})).await.refused(400, &["3 GPUs"]);
    tao.post(&jobs, json!({"actions": []})).await.refused(400, &["`actions`"]);
    tao.post(&jobs, json!({"actions": ["evaluate"], "job": uuid::Uuid::new_v4()})).await.refused(404, &["job"]);
    assert_eq!(tao.get(&jobs).await.json(), json!([]));
}

#[tokio::test]
async fn a_job_says_why_it_waits_and_keeps_the_spec_it_was_submitted_with() {
    let server = Server::start().await;
    let tao = Tao::user(&server).await;
    let model = format!("model/{}", id(&server.classification_model(json!({})).await));
    server.reaches(&server.submit(server.gated("busy", 2)).await, "running").await;
    tao.post(&format!("{model}/specs/train"), with(epochs(1), json!({"gpus": 2}))).await.json();
    let job = &tao.post(&format!("{model}/job"), json!({"actions": ["train"]})).await.json()[0];
    tao.post(&format!("{model}/specs/train"), epochs(5)).await.json();

    let waiting = tao.get(&format!("{model}/job/{}", id(job))).await.json();
    assert_eq!(waiting["status"], "Pending");
    assert!(waiting["result"]["detailed_status"]["message"].as_str().unwrap().contains("GPU"), "{waiting}");
    server.open("busy");
    assert_eq!(server.reaches(job, "succeeded").await["gpus"], 2);
    assert!(server.log(job).await.contains("epoch 1 of 1"));
}

#[tokio::test]
async fn cancel_doubles_as_pause_and_resume_takes_the_saved_spec() {
    let server = Server::start().await;
    let tao = Tao::user(&server).await;
    let model = format!("model/{}", id(&server.classification_model(json!({})).await));
    let job =
        &tao.post(&format!("{model}/job"), json!({"actions": ["train"], "specs": epochs(ENDLESS)})).await.json()[0];
    let path = format!("{model}/job/{}", id(job));
    server.logs_line(job, "epoch 1 of").await;
    tao.post(&format!("{path}/resume"), Value::Null).await.refused(400, &["only a paused or ended"]);
    tao.delete(&path).await.refused(400, &["cancel it first"]);
    tao.get(&format!("{path}/download")).await.refused(400, &["wait"]);

    tao.post(&format!("{model}/specs/train"), epochs(3)).await.json();
    assert_eq!(tao.post(&format!("{path}/cancel"), Value::Null).await.json(), json!({}));
    tao.post(&format!("{path}/resume"), Value::Null).await.json();
    server.reaches(job, "succeeded").await;
    assert!(server.log(job).await.contains("resuming after epoch 1\nepoch 2 of 3"));
    tao.post(&format!("{path}/cancel"), Value::Null).await.refused(404, &["already ended"]);
    tao.delete(&path).await.json();
    assert_eq!(tao.get(&path).await.status, 404);
}

#[tokio::test]
async fn a_job_from_any_dialect_is_read_and_canceled_in_every_other() {
    let server = Server::start().await;
    let model = server.classification_model(json!({})).await;
    let (user, users, orgs, v2) =
        (Tao::user(&server).await, Tao::users(&server).await, Tao::orgs(&server), Tao::v2(&server));
    let (old, new) = (format!("model/{}/job", id(&model)), format!("experiments/{}/jobs", id(&model)));
    let train = json!({"action": "train"});
    let flat = with(
        json!({"kind": "experiment", "action": "train", "network_arch": "classification_pyt"}),
        json!({"train_datasets": model["train_datasets"], "eval_dataset": model["eval_dataset"]}),
    );
    server.reaches(&server.submit(server.gated("busy", 2)).await, "running").await;

    for canceler in 0..5 {
        for job in [
            user.post(&old, json!({"actions": ["train"]})).await.json()[0].clone(),
            users.post(&new, train.clone()).await.json(),
            orgs.post(&new, train.clone()).await.json(),
            v2.post("jobs", flat.clone()).await.json(),
            server.submit(json!({"model": model["id"], "action": "train"})).await,
            server.submit(server.gated("never", 1)).await,
        ] {
            let native = server.job(&job).await;
            let (job, model) = (id(&job), native["model"].as_str().unwrap_or("all"));
            let views = [
                (&user, format!("model/{model}/job/{job}"), "/cancel", "Error"),
                (&users, format!("experiments/{model}/jobs/{job}"), ":cancel", "Canceled"),
                (&orgs, format!("experiments/{model}/jobs/{job}"), ":cancel", "Canceled"),
                (&v2, format!("jobs/{job}"), ":cancel", "Canceled"),
            ];
            for (tao, path, ..) in &views {
                assert_eq!(tao.get(path).await.json()["status"], "Pending");
            }
            match views.get(canceler) {
                Some((tao, path, verb, _)) => tao.post(&format!("{path}{verb}"), Value::Null).await.json(),
                None => server.steer(&native, "cancel").await.json(),
            };
            for (tao, path, _, status) in &views {
                assert_eq!(tao.get(path).await.json()["status"], *status);
            }
            assert_eq!(server.job(&native).await["state"], "canceled");
        }
    }
}

#[tokio::test]
async fn a_job_is_found_only_under_its_own_model() {
    let server = Server::start().await;
    let (_, job) = trained(&server).await;
    let other = server.classification_model(json!({})).await;
    Tao::user(&server).await.delete(&format!("model/{}/job/{job}", id(&other))).await.refused(404, &[&job]);
}

#[tokio::test]
async fn a_version_2_job_takes_after_its_parent_and_leaves_no_model_behind() {
    let server = Server::start().await;
    let tao = Tao::v2(&server);
    let data = server
        .dataset(json!({"type": "image_classification", "format": "classification_pyt"}), classification_archive())
        .await;
    let job =
        json!({"kind": "experiment", "network_arch": "classification_pyt", "name": "first", "parent_job_id": null});
    let train = json!({"action": "train", "specs": {"train": {"num_epochs": 3}}, "train_datasets": [data["id"]], "eval_dataset": data["id"]});
    tao.post("jobs", with(with(job.clone(), train.clone()), json!({"num_gpu": 9}))).await.refused(400, &["9 GPUs"]);
    let first = tao.post("jobs", with(job.clone(), train)).await;
    assert_eq!((first.status, &first.json()["network_arch"]), (201, &json!("classification_pyt")));
    let first = first.json();
    let path = format!("jobs/{}", id(&first));

    let choice = json!({"checkpoint_choose_method": "from_epoch_number", "name": "renamed",
        "checkpoint_epoch_number": {format!("from_epoch_number_{}", id(&first)): 2}});
    assert_eq!(tao.patch(&path, choice).await.json()["name"], "renamed");
    let second = tao.post("jobs", with(job, json!({"action": "evaluate", "parent_job_id": first["id"]}))).await.json();
    server.reaches(&second, "succeeded").await;
    assert!(server.log(&second).await.contains("model_epoch_002.pth"));
    assert_eq!(tao.get(&format!("{path}?return_specs=True")).await.json()["specs"]["train"]["num_epochs"], 3);
    assert_eq!(
        field(&tao.get("jobs?action=evaluate&network_arch=classification_pyt").await.json()["jobs"], "id"),
        [id(&second)]
    );

    tao.patch(&path, json!({"read_only": true})).await.json();
    tao.delete(&path).await.refused(400, &["`read_only`"]);
    tao.patch(&path, json!({"read_only": false})).await.json();
    for job in [&first, &second] {
        tao.delete(&format!("jobs/{}", id(job))).await.json();
    }
    tao.delete(&format!("datasets/{}", id(&data))).await.json();
}

#[tokio::test]
async fn renaming_a_job_in_version_2_leaves_a_shared_model_its_name() {
    let server = Server::start().await;
    let (model, job) = trained(&server).await;
    let model = format!("models/{model}");
    server.patch(&model, json!({"name": "pets"})).await.json();
    assert_eq!(Tao::v2(&server).patch(&format!("jobs/{job}"), json!({"name": "run"})).await.json()["name"], "run");
    assert_eq!(server.get(&model).await.json()["name"], "pets");
}

#[tokio::test]
async fn later_dialects_pause_retry_and_place_jobs() {
    let pools = "default_pool = 'a'\n[pools.a]\nruntime = 'process'\ngpus = ['0']\n\
                 [pools.b]\nruntime = 'process'\ngpus = [{ id = '1', type = 'A100' }]";
    let server = Server::with_config(pools).await;
    let tao = Tao::orgs(&server);
    assert_eq!(field(&Tao::v2(&server).get("jobs:gpu_types").await.json(), "id"), ["a", "b/A100"]);
    let model = format!("experiments/{}", id(&server.classification_model(json!({})).await));
    let (jobs, train) = (format!("{model}/jobs"), json!({"action": "train", "specs": epochs(ENDLESS)}));
    tao.post(&jobs, with(train.clone(), json!({"platform_id": "c"}))).await.refused(400, &["a, b"]);
    tao.post(&jobs, with(train.clone(), json!({"backend_details": {"backend_type": "slurm"}})))
        .await
        .refused(400, &["Slurm"]);
    let job = tao.post(&jobs, with(train, json!({"platform_id": "b/A100"}))).await.json();
    let path = format!("{jobs}/{}", id(&job));
    server.logs_line(&job, "epoch 1 of").await;

    tao.post(&format!("{path}:pause"), json!({"graceful": false})).await.json();
    server.reaches(&job, "paused").await;
    let shown = tao.get(&model).await.json();
    assert_eq!((&shown["status"], &shown["jobs"][id(&job)]["epoch"]), (&json!("Paused"), &json!(1)));
    tao.post(&format!("{path}:retry"), Value::Null).await.refused(400, &["paused"]);
    tao.post(&format!("{path}:cancel"), Value::Null).await.json();
    tao.post(&format!("{path}:pause"), Value::Null).await.json();

    let copy = tao.post(&format!("{path}:retry"), Value::Null).await.json();
    server.logs_line(&copy, &format!("epoch 1 of {ENDLESS}")).await;
    let copy = server.job(&copy).await;
    assert_eq!([&copy["pool"], &copy["name"]], ["b", "classification_pyt train Retry"]);
}

#[tokio::test]
async fn an_admin_cannot_take_over_a_commands_secrets_by_retrying_it() {
    let server = Server::start().await;
    let user = server.new_user("user", json!({"trusted": true})).await;
    let job = user.reaches(&user.submit(with(script("false"), json!({"env": {"A": "secret"}}))).await, "failed").await;
    let retry = format!("jobs/{}:retry", id(&job));
    Tao::v2(&server).post(&retry, Value::Null).await.refused(403, &["only its owner"]);
    Tao::v2(&user).post(&retry, Value::Null).await.json();
}
