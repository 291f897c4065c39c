//! Calls that act on many objects at once.

use super::*;

/// Each result's id, with its status or else its error code.
fn outcomes(reply: &Reply) -> Vec<(String, Value)> {
    let outcome = |result: &Value| {
        assert_eq!(result["status"] == "failed", result["error_desc"].is_string(), "{result}");
        (id(result).to_owned(), result.get("error_code").unwrap_or(&result["status"]).clone())
    };
    reply.json()["results"].as_array().unwrap().iter().map(outcome).collect()
}

#[tokio::test]
async fn a_bulk_deletion_checks_and_reports_each_object() {
    let server = Server::start().await;
    let (user, other) = (server.new_user("user", json!({})).await, server.new_user("other", json!({})).await);
    for (tao, collection, field, native, fields) in [
        (Tao::orgs(&user), "datasets", "dataset_ids", "datasets", json!({})),
        (Tao::orgs(&user), "experiments", "experiment_ids", "models", json!({"network": "dino"})),
        (Tao::orgs(&user), "workspaces", "workspace_ids", "workspaces", json!({})),
        (Tao::v2(&user), "datasets", "dataset_ids", "datasets", json!({})),
        (Tao::v2(&user), "workspaces", "workspace_ids", "workspaces", json!({})),
    ] {
        let make = async |owner: &Client| id(&owner.post(native, fields.clone()).await.json()).to_owned();
        let (theirs, own) = (make(&other).await, make(&user).await);
        let ids = [theirs.clone(), "no-id".to_owned(), own.clone(), own.clone()];
        let reply = tao.send(Method::DELETE, collection, json!({field: ids})).await;
        let expected = [json!(404), json!(400), json!("success"), json!(404)];
        assert_eq!(outcomes(&reply), ids.into_iter().zip(expected).collect::<Vec<_>>());
        assert_eq!(server.get(&format!("{native}/{theirs}")).await.status, 200);
        assert_eq!(server.get(&format!("{native}/{own}")).await.status, 404);

        for body in [json!({}), json!({field: []}), json!({field: theirs})] {
            tao.send(Method::DELETE, collection, body).await.refused(400, &[field]);
        }
        tao.send(Method::DELETE, collection, json!({field: vec![own; 1001]})).await.refused(413, &["1000"]);
    }
}

#[tokio::test]
async fn jobs_are_deleted_in_bulk_only_under_their_own_model_and_once_stopped() {
    let server = Server::start().await;
    let ((model, done), (_, elsewhere)) = (trained(&server).await, trained(&server).await);
    let running = server.submit(json!({"model": model, "action": "train", "spec": epochs(ENDLESS)})).await;
    let ids = json!({"job_ids": [id(&running), elsewhere, done]});
    let codes = |reply: Reply| outcomes(&reply).into_iter().map(|(_, outcome)| outcome).collect::<Vec<_>>();

    let reply = Tao::orgs(&server).send(Method::DELETE, &format!("experiments/{model}/jobs"), ids.clone()).await;
    assert!(reply.text().contains("cancel it first"), "{}", reply.text());
    assert_eq!(codes(reply), [json!(400), json!(404), json!("success")]);
    server.steer(&running, "cancel").await.json();
    let reply = Tao::v2(&server).send(Method::DELETE, "jobs", ids).await;
    assert_eq!(codes(reply), [json!("success"), json!("success"), json!(404)]);
    assert_eq!(server.get("jobs").await.json()["jobs"], json!([]));
}

#[tokio::test]
async fn canceling_all_of_a_models_jobs_spares_the_paused_and_other_users() {
    let server = Server::start().await;
    let (owner, other) = (server.new_user("owner", json!({})).await, server.new_user("other", json!({})).await);
    server.reaches(&server.submit(server.gated("busy", 2)).await, "running").await;
    let data = kitti_dataset(&owner).await;
    let model = json!({"network": "detectnet_v2", "release": "5.2", "train_datasets": [data], "eval_dataset": data});
    let model = id(&owner.post("models", model).await.json()).to_owned();
    let convert = json!({"dataset": data, "action": "convert", "gpus": 1});

    for (path, body, reaches_training) in [
        (format!("experiments/{model}:cancel_all_jobs"), Value::Null, true),
        ("experiments:cancel_all_jobs".to_owned(), json!({"experiment_ids": [model]}), true),
        (format!("datasets/{data}:cancel_all_jobs"), Value::Null, false),
        ("datasets:cancel_all_jobs".to_owned(), json!({"dataset_ids": [data]}), false),
    ] {
        let (paused, parent) = (owner.submit(convert.clone()).await, owner.submit(convert.clone()).await);
        owner.steer(&paused, "pause").await.json();
        let training = owner.submit(json!({"model": model, "action": "train", "after": parent["id"]})).await;

        let refused = Tao::orgs(&other).post(&path, body.clone()).await;
        assert!(refused.status == 404 || outcomes(&refused)[0].1 == 404, "{}", refused.text());
        assert_eq!(owner.job(&parent).await["state"], "queued");

        let reply = Tao::orgs(&owner).post(&path, body).await.json();
        assert!(reply["message"].is_string() || reply["results"][0]["status"] == "success", "{reply}");
        assert_eq!(owner.job(&parent).await["state"], "canceled");
        assert_eq!(owner.ended(&training).await["state"], if reaches_training { "canceled" } else { "failed" });
        assert_eq!(owner.job(&paused).await["state"], "paused");
    }
}
