//! A model's jobs, each found again, resumed or submitted.

use anyhow::Result;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::super::{
    http::{Client, read},
    output::{remark, short_id},
    spec::{Assignment, assign},
};
use super::names::Model;
use crate::domain::{lifecycle::State, time::Timestamp};

/// With room for the action, within what the server takes for a name.
const NAME_CHARS: usize = 200;

#[derive(clap::Args)]
pub struct Options {
    /// A spec value, such as train.num_epochs=20. It is read as JSON, or else as text
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<Assignment>,
    /// How many GPUs [default: one, if the pool has any]
    #[arg(long, value_name = "N")]
    pub gpus: Option<u32>,
    /// Where to run [default: the server's default pool]
    #[arg(long)]
    pub pool: Option<String>,
}

impl Options {
    pub fn spec(&self) -> Value {
        assign(Map::new(), &self.set)
    }

    /// Two commands that differ in these are not the same one.
    pub fn settings(&self) -> Value {
        json!({ "spec": self.spec(), "gpus": self.gpus, "pool": self.pool })
    }
}

#[derive(Deserialize)]
pub struct Step {
    pub id: String,
    pub action: String,
    pub state: State,
    ended_at: Option<Timestamp>,
}

impl Step {
    pub fn page(&self, client: &Client) -> String {
        client.dashboard_page(&format!("jobs/{}", self.id))
    }

    /// Its parent has been resumed since, so it is about an earlier checkpoint.
    fn is_outdated_by(&self, parent: &Self) -> bool {
        self.state == State::Succeeded && (parent.state != State::Succeeded || parent.ended_at > self.ended_at)
    }
}

pub struct Steps<'a> {
    pub client: &'a Client,
    pub model: &'a Model,
    pub pool: Option<&'a str>,
}

impl Steps<'_> {
    /// By which they are told from the jobs that the user has given the model.
    fn name(&self, action: &str) -> String {
        format!("{} {action}", self.model.name.chars().take(NAME_CHARS).collect::<String>())
    }

    pub async fn find(&self, action: &str, after: Option<&Step>) -> Result<Option<Step>> {
        let after = after.map(|parent| ("after", parent.id.clone()));
        let filters = [("name", self.name(action)), ("action", action.to_owned())].into_iter().chain(after);
        newest(self.client, self.model, filters).await
    }

    /// Refuses the spec of a job whose parent is not queued yet. The server checks a spec before it misses a parent,
    /// so a refusal is the spec's fault unless an empty spec gets the same one.
    pub async fn check_early(&self, action: &str, spec: &Value) -> Result<()> {
        let dry_run = async |spec: &Value| {
            let request = json!({ "model": self.model.id, "action": action, "spec": spec, "pool": self.pool });
            let post = || self.client.request(Method::POST, "jobs").query(&[("dry_run", true)]).json(&request);
            self.client.call_until_answered(post).await.err()
        };
        let empty = json!({});
        if *spec != empty
            && let Some(refusal) = dry_run(spec).await
            && dry_run(&empty).await.is_none_or(|usual| usual.to_string() != refusal.to_string())
        {
            return Err(refusal);
        }
        Ok(())
    }

    /// A job that has succeeded, or is on its way.
    pub async fn ensure(&self, action: &str, spec: Value, gpus: Option<u32>, after: Option<&Step>) -> Result<Step> {
        let client = self.client;
        let is_current = |step: &Step| after.is_none_or(|parent| !step.is_outdated_by(parent));
        match self.find(action, after).await?.filter(is_current) {
            Some(step) if step.state.is_at_rest() && step.state != State::Succeeded => {
                if after.is_none_or(|parent| parent.state == State::Succeeded) {
                    remark(&format!("resuming job {}, which was left {}", short_id(&step.id), step.state.name()));
                }
                read(&client.change(Method::POST, &format!("jobs/{}/resume", step.id), &json!({})).await?)
            }
            Some(step) => Ok(step),
            None => {
                let request = json!({
                    "model": self.model.id, "action": action, "name": self.name(action), "spec": spec,
                    "gpus": gpus, "pool": self.pool, "after": after.map(|parent| &parent.id),
                });
                let key = uuid::Uuid::new_v4().to_string();
                let submit = || client.request(Method::POST, "jobs").header("Idempotency-Key", &key).json(&request);
                read(&client.call_until_answered(submit).await?)
            }
        }
    }
}

pub async fn newest(
    client: &Client,
    model: &Model,
    filters: impl IntoIterator<Item = (&'static str, String)>,
) -> Result<Option<Step>> {
    let query: Vec<_> = [("model", model.id.clone()), ("limit", 1.to_string())].into_iter().chain(filters).collect();
    Ok(read::<Vec<Step>>(&client.get("jobs", &query).await?["jobs"])?.pop())
}

pub async fn delete_if_unused(client: &Client, model: &Model) {
    if let Ok(None) = newest(client, model, []).await {
        let _ = client.change(Method::DELETE, &format!("models/{}", model.id), &Value::Null).await;
    }
}

/// By action.
pub fn ids(steps: &[Step]) -> Map<String, Value> {
    steps.iter().map(|step| (step.action.clone(), step.id.clone().into())).collect()
}
