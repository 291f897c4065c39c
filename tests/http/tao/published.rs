//! Each of the 60 operations in NVIDIA's document of version 1 is called, in one user's way from a workspace to its
//! deletion.

use std::{collections::BTreeSet, sync::Mutex};

use super::*;
use crate::support::bucket::Storage;

/// Calls routes by their templates, and keeps count.
struct Tour {
    tao: Tao,
    /// Each placeholder with its value.
    names: Mutex<Vec<(&'static str, String)>>,
    called: Mutex<BTreeSet<String>>,
}

impl Tour {
    fn name(&self, placeholder: &'static str, thing: &Value) -> String {
        self.names.lock().unwrap().insert(0, (placeholder, id(thing).to_owned()));
        id(thing).to_owned()
    }

    async fn reply(&self, operation: &str, body: Value) -> Reply {
        self.called.lock().unwrap().insert(operation.split('?').next().unwrap().to_owned());
        let (method, template) = operation.split_once(' ').unwrap();
        let fill = |path: String, (placeholder, value): &(&str, String)| path.replace(placeholder, value);
        let path = self.names.lock().unwrap().iter().fold(format!("{}{template}", self.tao.base), fill);
        self.tao.client.send(method.parse().unwrap(), &path, body).await
    }

    async fn send(&self, operation: &str, body: Value) -> Value {
        let reply = self.reply(operation, body).await;
        assert!(reply.status < 300, "{operation}: {}", reply.text());
        reply.json()
    }

    async fn call(&self, operation: &str) -> Value {
        self.send(operation, Value::Null).await
    }

    async fn in_bulk(&self, operation: &str, field: &str, id: &str) {
        let results = self.send(operation, json!({field: [id]})).await;
        assert_eq!(results, json!({"results": [{"id": id, "status": "success"}]}), "{operation}");
    }

    /// Lists, changes and reads the only object of a collection.
    async fn visit(&self, collection: &str, placeholder: &str) {
        for method in ["PUT", "PATCH"] {
            self.send(&format!("{method} /{collection}/{placeholder}"), json!({"name": method})).await;
            assert_eq!(self.call(&format!("GET /{collection}/{placeholder}")).await["name"], method);
        }
        assert_eq!(field(&self.call(&format!("GET /{collection}")).await[collection], "name"), ["PATCH"]);
    }

    /// What the jobs of datasets and of models have in common. Leaves `{job}` a job that has succeeded.
    async fn visit_jobs(&self, server: &Server, owner: &str, request: Value) {
        let (jobs, job) = (format!("{owner}/jobs"), format!("{owner}/jobs/{{job}}"));
        let (collection, placeholder) = owner[1..].split_once('/').unwrap();
        let action = request["action"].as_str().unwrap();
        self.name("{action}", &json!(action));
        assert!(self.call(&format!("GET {owner}/specs/{{action}}/schema")).await["default"].is_object());

        let busy = server.reaches(&server.submit(server.gated("never", 2)).await, "running").await;
        let submit = async || self.name("{job}", &self.send(&format!("POST {jobs}"), request.clone()).await);
        let status = async || self.call(&format!("GET {job}")).await["status"].clone();
        let first = submit().await;
        self.call(&format!("POST {owner}:cancel_all_jobs")).await;
        assert_eq!(status().await, "Canceled");
        self.in_bulk(&format!("DELETE {jobs}"), "job_ids", &first).await;

        submit().await;
        let subject = self.names.lock().unwrap().iter().find(|(name, _)| *name == placeholder).unwrap().1.clone();
        let ids = format!("{}_ids", collection.trim_end_matches('s'));
        self.in_bulk(&format!("POST /{collection}:cancel_all_jobs"), &ids, &subject).await;
        assert_eq!(status().await, "Canceled");
        self.call(&format!("DELETE {job}")).await;

        submit().await;
        self.call(&format!("POST {job}:cancel")).await;
        let copy = self.call(&format!("POST {job}:retry")).await;
        self.name("{job}", &copy);
        server.steer(&busy, "cancel").await.json();
        server.reaches(&copy, "succeeded").await;
        assert_eq!(field(&self.call(&format!("GET {jobs}")).await["jobs"], "status"), ["Done", "Canceled"]);
        assert!(self.reply(&format!("GET {job}/logs"), Value::Null).await.text().ends_with("Done EOF\n"));
        let archive = self.reply(&format!("GET {job}:download"), Value::Null).await;
        assert!(names_in(&archive.body).iter().any(|name| name.ends_with("status.json")));
        let schema = self.call(&format!("GET {job}/schema")).await;
        assert!(schema["properties"].is_object());
        assert_eq!(schema["default"], self.call(&format!("GET {job}")).await["specs"]);
    }
}

#[tokio::test]
async fn every_published_operation_answers() {
    let (storage, server) = Storage::start().await;
    let user = server.new_user("user", json!({})).await;
    let tour = Tour { tao: Tao::orgs(&user), names: Mutex::default(), called: Mutex::default() };
    let login = json!({"ngc_api_key": user.key, "ngc_org_name": "lab"});
    assert_eq!(user.post("/api/v1/login", login).await.json()["user_id"], user.user_id().await);
    tour.called.lock().unwrap().insert("POST /api/v1/login".to_owned());
    assert_eq!(tour.call("GET :gpu_types").await["local"]["gpu_count"], 2);
    tour.reply("POST /super_endpoint", json!({})).await.refused(501, &["call each route directly"]);

    tour.name("{workspace}", &tour.send("POST /workspaces", storage.tao_fields()).await);
    tour.visit("workspaces", "{workspace}").await;
    storage.put(&["data/cars/images.tar.gz", "data/cars/labels.tar.gz"]);
    let found = tour.call("GET /workspaces/{workspace}:get_datasets?dataset_type=object_detection").await;
    assert_eq!(found["dataset_paths"], json!(["/data/cars"]));
    tour.call("DELETE /workspaces/{workspace}").await;
    let workspace = tour.send("POST /workspaces", storage.tao_fields()).await;
    tour.in_bulk("DELETE /workspaces", "workspace_ids", id(&workspace)).await;

    let formats = tour.call("POST /datasets:get_formats?dataset_type=object_detection").await;
    assert!(formats["dataset_formats"].as_array().unwrap().contains(&json!("kitti")), "{formats}");
    let kitti = json!({"type": "object_detection", "format": "kitti"});
    let dataset = tour.name("{dataset}", &tour.send("POST /datasets", kitti).await);
    tour.visit("datasets", "{dataset}").await;
    tour.in_bulk("DELETE /datasets", "dataset_ids", &dataset).await;
    tour.name("{dataset}", &json!(kitti_dataset(&user).await));
    tour.visit_jobs(&server, "/datasets/{dataset}", json!({"action": "convert", "num_gpu": 1})).await;
    tour.call("DELETE /datasets/{dataset}").await;

    let model = tour.name("{model}", &tour.send("POST /experiments", json!({"network_arch": "dino"})).await);
    tour.visit("experiments", "{model}").await;
    tour.in_bulk("DELETE /experiments", "experiment_ids", &model).await;
    let model = tour.name("{model}", &user.classification_model(json!({})).await);
    tour.visit_jobs(&server, "/experiments/{model}", json!({"action": "train", "specs": epochs(2)})).await;
    let job = "/experiments/{model}/jobs/{job}";
    assert_eq!(tour.call(&format!("POST {job}:get_epoch_numbers")).await, json!({"data": [1, 2]}));

    tour.send(&format!("POST {job}:publish_model"), json!({"display_name": "mine"})).await;
    let base = tour.call("GET /experiments:base?name=mine").await;
    tour.name("{model}", &base["experiments"][0]);
    assert!(tour.call("GET /experiments/{model}/specs/{action}/schema:base").await["default"]["train"].is_object());
    tour.name("{model}", &json!(model));
    tour.call(&format!("POST {job}:remove_published_model")).await;
    assert_eq!(tour.call("GET /experiments:base?name=mine").await["experiments"], json!([]));

    tour.send(&format!("POST {job}:resume"), json!({"specs": epochs(ENDLESS)})).await;
    let resumed = tour.call(&format!("GET {job}")).await;
    user.logs_line(&resumed, "epoch 3 of").await;
    tour.call(&format!("POST {job}:pause")).await;
    user.reaches(&resumed, "paused").await;

    let automl = json!({"automl_enabled": true, "automl_algorithm": "bayesian", "automl_max_recommendations": 2});
    tour.send("PATCH /experiments/{model}", json!({"automl_settings": automl})).await;
    let search = tour.send("POST /experiments/{model}/jobs", json!({"action": "train", "specs": epochs(1)})).await;
    tour.name("{job}", &user.reaches(&search, "succeeded").await);
    assert_eq!(tour.call(&format!("GET {job}:automl_details")).await["experiments"].as_object().unwrap().len(), 2);
    tour.call("DELETE /experiments/{model}").await;

    let called = tour.called.lock().unwrap();
    assert_eq!(called.len(), 60, "{called:#?}");
}
