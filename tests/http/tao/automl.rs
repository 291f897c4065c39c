//! AutoML as each version's notebooks ask for it.

use super::*;

const LR: &str = "train.train_config.optimizer.lr";

fn stat<'a>(stats: &'a Value, name: &str) -> &'a Value {
    &stats.as_array().unwrap().iter().find(|stat| stat["metric"] == name).unwrap()["value"]
}

/// A model's path in the oldest dialect, and the id of its search.
async fn submit_search(tao: &Tao, model: Value, settings: Value, specs: Value) -> (String, Value) {
    let model = format!("model/{}", id(&tao.client.classification_model(model).await));
    tao.patch(&model, with(json!({"automl_enabled": true}), settings)).await.json();
    let ids = tao.post(&format!("{model}/job"), json!({"actions": ["train"], "specs": specs})).await.json();
    (model, ids[0].clone())
}

#[tokio::test]
async fn a_train_job_is_one_search_whose_best_model_goes_to_children_and_downloads() {
    let server = Server::start().await;
    let tao = Tao::user(&server).await;
    let settings = json!({
        "automl_algorithm": "Bayesian", "metric": "kpi", "automl_max_recommendations": 3,
        "automl_add_hyperparameters": format!("['{LR}']"), "override_automl_disabled_params": true,
        "automl_remove_hyperparameters": "['train.train_config.optimizer.weight_decay']",
    });
    let (model, search) = submit_search(&tao, json!({}), settings, epochs(2)).await;
    let child = tao.post(&format!("{model}/job"), json!({"job": search, "actions": ["export"]})).await.json();
    server.reaches(&child[0], "succeeded").await;
    let plan = server.get(&format!("jobs/{}/plan", id(&child[0]))).await.text();
    assert!(plan.contains(&format!("{}/best_model/train/model_epoch_002.pth", id(&search))), "{plan}");

    let (path, best) = (format!("{model}/job/{}", id(&search)), &server.job(&search).await["search"]["best"]);
    assert!(best["params"].as_object().unwrap().keys().eq([LR]));
    let job = tao.get(&path).await.json();
    assert_eq!(job["status"], "Done");
    assert_eq!(job["result"]["automl_result"], json!([{"metric": "best_accuracy_top-1", "value": best["value"]}]));
    assert_eq!(stat(&job["result"]["stats"], "Number of epochs yet to start"), "0");
    assert_eq!(field(&tao.get(&format!("{model}/job")).await.json(), "action"), ["export", "train"]);
    let names = names_in(&tao.get(&format!("{path}/download")).await.body);
    for name in ["controller.json", "spec.yaml", "train/model_epoch_002.pth"] {
        assert!(names.contains(&format!("{}/best_model/{name}", id(&search))), "{names:?}");
    }
    let controller = server.get(&format!("jobs/{}/files/best_model/controller.json", id(&search))).await.json();
    assert_eq!(field(&controller, "status"), ["success"; 3]);
    assert_eq!(controller[best["number"].as_u64().unwrap() as usize]["result"], best["value"]);

    let (orgs, path) = (Tao::orgs(&server), format!("experiments/all/jobs/{}", id(&search)));
    assert_eq!(orgs.get(&path).await.json()["job_details"][id(&best["job"])]["specs"], best["params"]);
    assert_eq!(orgs.get(&format!("{path}:automl_details")).await.json()["best_experiment_id"], best["number"]);
    assert!(orgs.get(&format!("{path}/logs?automl_experiment_index=2")).await.text().contains("epoch 2 of 2"));
    orgs.get(&format!("{path}/logs?automl_experiment_index=3")).await.refused(404, &["trial 3"]);
}

#[tokio::test]
async fn a_search_whose_trials_all_crash_is_an_error_with_the_cause() {
    let server = Server::start().await;
    let tao = Tao::user(&server).await;
    let crash = json!({"env": {"STAND_IN_FAIL": "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB"}});
    let (model, search) = submit_search(&tao, crash, json!({}), epochs(1)).await;
    let failed = server.reaches(&search, "failed").await;
    let job = tao.get(&format!("{model}/job/{}", id(&search))).await.json();
    let message = job["result"]["detailed_status"]["message"].as_str().unwrap();
    assert!(job["status"] == "Error" && message.contains("(cuda-oom)") && message.contains("2.00 GiB"), "{job}");

    let copy =
        Tao::orgs(&server).post(&format!("experiments/all/jobs/{}:retry", id(&search)), Value::Null).await.json();
    let copy = server.reaches(&copy, "failed").await;
    assert_eq!(copy["search"]["trials"][0]["params"], failed["search"]["trials"][0]["params"]);
}

#[tokio::test]
async fn a_search_says_why_it_waits_and_is_canceled_and_resumed_with_a_new_spec() {
    let server = Server::start().await;
    let tao = Tao::user(&server).await;
    let hog = server.submit(server.gated("free", 2)).await;
    server.reaches(&hog, "running").await;
    let (model, search) =
        submit_search(&tao, json!({}), json!({"automl_max_recommendations": 3}), epochs(ENDLESS)).await;
    let path = format!("{model}/job/{}", id(&search));
    server.logs_line(&search, "trial 0 is job").await;
    let result = &tao.get(&path).await.json()["result"];
    assert!(result["detailed_status"]["message"].as_str().unwrap().contains("The next trial is queued"), "{result}");
    assert_eq!(stat(&result["stats"], "Number of epochs yet to start"), &(3 * ENDLESS).to_string());

    server.open("free");
    server.logs_line(&search, "trial 2 is job").await;
    tao.post(&format!("{path}/cancel"), Value::Null).await.json();
    tao.post(&format!("{path}/resume"), json!({"specs": epochs(2)})).await.json();
    assert_eq!(field(&server.reaches(&search, "succeeded").await["search"]["trials"], "state"), ["succeeded"; 3]);
}

#[tokio::test]
async fn every_versions_settings_are_one_set_and_bad_ones_are_refused() {
    let server = Server::start().await;
    let model = server.classification_model(json!({})).await;
    let (user, orgs) = (Tao::user(&server).await, Tao::orgs(&server));
    let (old, new) = (format!("model/{}", id(&model)), format!("experiments/{}", id(&model)));
    let settings = json!({
        "automl_enabled": "True", "automl_algorithm": "hyperband", "metric": "loss", "automl_hyperparameters": [LR],
        "override_automl_disabled_params": "true", "automl_delete_intermediate_ckpt": false,
        "automl_range_override": [{"parameter": LR, "valid_min": 0.001, "valid_max": "0.5", "valid_options": ""}],
        "algorithm_specific_params": {"automl_max_epochs": "4", "automl_reduction_factor": 2},
    });
    orgs.patch(&new, json!({"automl_settings": settings})).await.json();
    let shown = user.get(&old).await.json();
    assert_eq!((&shown["automl_R"], &shown["automl_nu"], &shown["metric"]), (&json!(4), &json!(2), &json!("loss")));
    user.patch(&old, with(shown, json!({"automl_R": 2}))).await.json();
    assert_eq!(orgs.get(&new).await.json()["automl_settings"]["automl_max_epochs"], 2);

    let train = json!({"action": "train", "specs": epochs(9)});
    let job = orgs.post(&format!("{new}/jobs"), train.clone()).await.json();
    let search = &server.reaches(&job, "succeeded").await["search"];
    assert_eq!(search["space"], json!({LR: {"min": 0.001, "max": 0.5, "log": true}}));
    assert_eq!((&search["goal"], &search["max_trials"]), (&json!("min"), &json!(4)));
    for trial in search["trials"].as_array().unwrap() {
        assert!(server.get(&format!("jobs/{}/files", id(&trial["job"]))).await.text().contains(".pth"));
    }

    user.patch(&old, json!({"automl_algorithm": "pbt"})).await.refused(400, &["`pbt`", "bayesian, hyperband, asha"]);
    user.patch(&old, json!({"automl_R": "many"})).await.refused(400, &["`automl_R`"]);
    user.patch(&old, json!({"automl_add_hyperparameters": "['train.nope']"})).await.json();
    orgs.post(&format!("{new}/jobs"), train).await.refused(400, &["no parameter `train.nope`"]);

    let details = "automl:get_param_details?network_arch=classification_timm&parameters=train.lr,train.batch_size";
    let details = &Tao::v2(&server).get(details).await.json()["parameter_details"];
    assert_eq!(
        (field(details, "value_type"), &details[1]["default"]["valid_max"]),
        (vec!["number", "integer"], &json!(128.0))
    );
}
