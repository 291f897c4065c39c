//! What a resume or a rerun changes in a job's request.

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, json};

use crate::{
    automl::{PARAMS_FILE, SearchRequest},
    domain::{
        ids::{DatasetId, JobId},
        job::{CommandTask, Subject},
        project::{Project, is_within},
        secret::Secret,
        spec_path,
    },
    service::{JobRequest, TaskRequest},
};

/// `None` keeps what the job has, and `Some(None)` removes it. So does `None` as a value of a map.
#[derive(Default)]
pub struct JobChanges {
    pub subject: Option<Subject>,
    pub action: Option<String>,
    /// Merged over the job's.
    pub spec: Option<Value>,
    pub spec_text: Option<String>,
    pub command: Option<Vec<String>>,
    pub image: Option<Option<String>>,
    pub project: Option<Project>,
    /// The only paths that `project` replaces; with none, it replaces all.
    pub project_paths: Vec<String>,
    pub requirements: Option<Option<String>>,
    pub files: BTreeMap<String, Option<String>>,
    pub datasets: BTreeMap<String, Option<DatasetId>>,
    pub name: Option<String>,
    pub env: BTreeMap<String, Option<Secret>>,
    pub gpus: Option<u32>,
    pub nodes: Option<u32>,
    /// `spec` is a whole one that was posted back, so its counts of GPUs and nodes ask for nothing.
    pub ignores_counts_in_spec: bool,
    pub cpus: Option<Option<u32>>,
    pub memory_mb: Option<Option<u64>>,
    pub gpu_type: Option<Option<String>>,
    pub pool: Option<String>,
    pub priority: Option<i32>,
    pub time_limit: Option<Option<Duration>>,
    pub silence_limit: Option<Duration>,
    pub stop_grace: Option<Duration>,
    pub retries: Option<u32>,
    pub after: Option<Option<JobId>>,
    /// Counts only beside `after`.
    pub takes_stopped_parent: bool,
    pub search: Option<Option<SearchRequest>>,
}

impl JobChanges {
    /// One of those given that only a new job can have otherwise.
    pub(in crate::service) fn fixed_field(&self) -> Option<&'static str> {
        first_given([
            ("model", matches!(self.subject, Some(Subject::Model(_)))),
            ("dataset", self.subject.is_some()),
            ("action", self.action.is_some()),
            ("spec_text", self.spec_text.is_some()),
            ("datasets", !self.datasets.is_empty()),
            ("name", self.name.is_some()),
            ("pool", self.pool.is_some()),
            ("priority", self.priority.is_some()),
            ("retries", self.retries.is_some()),
            (if self.takes_stopped_parent { "from" } else { "after" }, self.after.is_some()),
            ("search", self.search.is_some()),
        ])
    }

    fn field_of_actions(&self) -> Option<&'static str> {
        first_given([
            ("model", matches!(self.subject, Some(Subject::Model(_)))),
            ("dataset", self.subject.is_some()),
            ("action", self.action.is_some()),
            ("spec", self.spec.is_some()),
            ("spec_text", self.spec_text.is_some()),
        ])
    }

    pub(in crate::service) fn field_of_commands(&self) -> Option<&'static str> {
        first_given([
            ("command", self.command.is_some()),
            ("image", self.image.is_some()),
            ("project", self.project.is_some()),
            ("requirements", self.requirements.is_some()),
            ("files", !self.files.is_empty()),
            ("datasets", !self.datasets.is_empty()),
        ])
    }

    pub(in crate::service) fn apply(mut self, mut old: JobRequest) -> Result<JobRequest, String> {
        self.change_task(&mut old.task)?;
        merge(&mut old.env, self.env);
        Ok(JobRequest {
            name: self.name.or(old.name),
            gpus: self.gpus.or(old.gpus),
            nodes: self.nodes.or(old.nodes),
            cpus: self.cpus.unwrap_or(old.cpus),
            memory_mb: self.memory_mb.unwrap_or(old.memory_mb),
            gpu_type: self.gpu_type.unwrap_or(old.gpu_type),
            pool: self.pool.or(old.pool),
            priority: self.priority.unwrap_or(old.priority),
            time_limit: self.time_limit.unwrap_or(old.time_limit),
            silence_limit: self.silence_limit.or(old.silence_limit),
            stop_grace: self.stop_grace.or(old.stop_grace),
            retries: self.retries.or(old.retries),
            after: self.after.unwrap_or(old.after),
            takes_stopped_parent: self.after.map_or(old.takes_stopped_parent, |_| self.takes_stopped_parent),
            search: self.search.unwrap_or(old.search),
            ..old
        })
    }

    fn change_task(&mut self, task: &mut TaskRequest) -> Result<(), String> {
        match task {
            TaskRequest::Command(command) => match self.field_of_actions() {
                Some(field) => return Err(format!("`{field}`: a command has no {field}")),
                None => self.change_command(command),
            },
            TaskRequest::Action { subject, action, spec, spec_text } => {
                if let Some(field) = self.field_of_commands() {
                    return Err(format!("`{field}` goes only with a command, and this job is the action `{action}`"));
                }
                *subject = self.subject.unwrap_or(*subject);
                if let Some(other) = self.action.take() {
                    *action = other;
                }
                match (&self.spec, self.spec_text.take()) {
                    (Some(_), Some(_)) => return Err("give `spec` or `spec_text`, not both".to_owned()),
                    (None, Some(text)) => (*spec, *spec_text) = (None, Some(text)),
                    (Some(changes), None) if spec_text.is_some() && *changes != json!({}) => {
                        return Err("`spec`: this job has a `spec_text`, in which no value can be set".to_owned());
                    }
                    (Some(changes), None) => spec_path::merge(spec.get_or_insert_default(), changes),
                    (None, None) => {}
                }
            }
        }
        Ok(())
    }

    fn change_command(&mut self, command: &mut CommandTask) {
        if let Some(argv) = self.command.take() {
            command.argv = argv;
        }
        if let Some(image) = self.image.take() {
            command.image = image;
        }
        if let Some(requirements) = self.requirements.take() {
            command.requirements = requirements;
        }
        if let Some(project) = self.project.take() {
            command.project = Some(project);
            // They would win over its files of the same names. A trial's values are not among the user's files.
            command.files.retain(|name, _| name == PARAMS_FILE || !is_within(name, &self.project_paths));
        }
        merge(&mut command.files, std::mem::take(&mut self.files));
        merge(&mut command.datasets, std::mem::take(&mut self.datasets));
    }
}

fn first_given<const N: usize>(fields: [(&'static str, bool); N]) -> Option<&'static str> {
    fields.into_iter().find_map(|(field, is_given)| is_given.then_some(field))
}

fn merge<T>(map: &mut BTreeMap<String, T>, changes: BTreeMap<String, Option<T>>) {
    for (name, value) in changes {
        match value {
            Some(value) => map.insert(name, value),
            None => map.remove(&name),
        };
    }
}
