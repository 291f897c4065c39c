//! TAO's dialects. NVIDIA's own clients and notebooks are driven by `tests/real/run clients`.

mod automl;
mod bulk;
mod discovery;
mod files;
mod job_options;
mod jobs;
mod objects;
mod published;
mod requests;
mod sources;

use reqwest::{Method, multipart};

use crate::support::*;

/// The stand-in trainer waits after its first epoch when it is asked for this many.
const ENDLESS: u32 = 999;

/// One user's view of one dialect. Paths are relative to its base.
struct Tao {
    client: Client,
    base: String,
}

impl Tao {
    async fn user(client: &Client) -> Self {
        Self { base: format!("/api/v1/user/{}", client.user_id().await), client: client.clone() }
    }

    async fn users(client: &Client) -> Self {
        Self { base: format!("/api/v1/users/{}", client.user_id().await), client: client.clone() }
    }

    fn orgs(client: &Client) -> Self {
        Self { base: "/api/v1/orgs/lab".to_owned(), client: client.clone() }
    }

    fn v2(client: &Client) -> Self {
        Self { base: "/api/v2/orgs/lab".to_owned(), client: client.clone() }
    }

    async fn send(&self, method: Method, path: &str, body: Value) -> Reply {
        self.client.send(method, &format!("{}/{path}", self.base), body).await
    }

    async fn get(&self, path: &str) -> Reply {
        self.send(Method::GET, path, Value::Null).await
    }

    async fn post(&self, path: &str, body: Value) -> Reply {
        self.send(Method::POST, path, body).await
    }

    async fn patch(&self, path: &str, body: Value) -> Reply {
        self.send(Method::PATCH, path, body).await
    }

    async fn delete(&self, path: &str) -> Reply {
        self.send(Method::DELETE, path, Value::Null).await
    }

    async fn upload(&self, path: &str, archive: Vec<u8>) -> Reply {
        let form = multipart::Form::new().text("note", "ignored").part("file", multipart::Part::bytes(archive));
        Reply::to(self.client.request(Method::POST, &format!("{}/{path}", self.base)).multipart(form)).await
    }
}

/// A spec for `classification_pyt` of releases 5.2 and 5.5.
fn epochs(count: u32) -> Value {
    json!({"train": {"train_config": {"runner": {"max_epochs": count}}}})
}

/// The ids of a new model, and of a job that has trained it for two epochs.
async fn trained(client: &Client) -> (String, String) {
    let model = client.classification_model(json!({})).await;
    let job = client.run(json!({"model": model["id"], "action": "train", "spec": epochs(2)})).await;
    (id(&model).to_owned(), id(&job).to_owned())
}

/// The id of a new dataset of release 5.2, which has the action `convert`.
async fn kitti_dataset(client: &Client) -> String {
    let kind = json!({"type": "object_detection", "format": "kitti", "release": "5.2"});
    let files = tar_gz(&[("images/1.png", ""), ("labels/1.txt", "car 0 0 0 1 1 9 9 0 0 0 0 0 0 0")]);
    id(&client.dataset(kind, files).await).to_owned()
}

fn field<'a>(list: &'a Value, name: &str) -> Vec<&'a str> {
    list.as_array().unwrap().iter().map(|item| item[name].as_str().unwrap()).collect()
}
