//! The fixed limits on what a request may have the server store. `docs/configuration.md` lists them.

use serde::Serialize;

use super::{
    about::{About, Environment},
    model::Model,
};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Lists are made of this many. A pool's own size is checked later.
const MOST_GPUS: u32 = 1024;
const MOST_NODES: u32 = 4096;

pub const DESCRIPTION: Limit = Limit::bytes(64 * KIB, "shorten it");
/// For any text with no limit of its own.
pub const TEXT: Limit = Limit::bytes(16 * KIB, "shorten it");
pub const SPEC: Limit = Limit::bytes(4 * MIB, "put large data in a dataset");
pub const COMMAND: Limit = Limit::bytes(MIB, "pass long input in `files`");
/// Linux starts no program with a longer argument or variable.
pub const ARGUMENT: Limit = Limit::bytes(128 * KIB - 1, "pass long input in a file");
pub const FILES: Limit = Limit::entries(10_000, "upload them as a dataset");
pub const REQUIREMENTS: Limit = Limit::bytes(MIB, "send the file in the project, and give `-r FILE`");
pub const FILE_NAME: Limit = Limit::bytes(KIB, "shorten it");
/// For the datasets, models or jobs that one field names.
pub const IDS: Limit = Limit::entries(1000, "name fewer");
const ENVIRONMENT: Limit = Limit::bytes(256 * KIB, "pass long input in a file");
const SETTINGS: Limit = Limit::bytes(128 * KIB, "shorten them");

/// Says which limit, and what to do.
#[derive(Debug)]
pub struct TooLarge(pub String);

pub struct Limit {
    most: usize,
    unit: &'static str,
    advice: &'static str,
}

impl Limit {
    const fn bytes(most: usize, advice: &'static str) -> Self {
        Self { most, unit: "bytes", advice }
    }

    const fn entries(most: usize, advice: &'static str) -> Self {
        Self { most, unit: "entries", advice }
    }

    pub fn check(&self, what: &str, size: usize) -> Result<(), TooLarge> {
        self.check_change(what, size, 0)
    }

    /// What was stored before there was a limit may stay as it is, or shrink.
    pub fn check_change(&self, what: &str, size: usize, before: usize) -> Result<(), TooLarge> {
        let Self { most, unit, advice } = self;
        if size > before.max(*most) {
            return Err(TooLarge(format!("the limit for {what} is {most} {unit}, and this has {size}; {advice}")));
        }
        Ok(())
    }
}

pub fn check_shape(gpus: u32, nodes: u32) -> Result<(), String> {
    if gpus > MOST_GPUS {
        return Err(format!("no node has {gpus} GPUs; `gpus` counts those of one node"));
    }
    if nodes > MOST_NODES {
        return Err(format!("a job may have at most {MOST_NODES} nodes, not {nodes}; ask for fewer"));
    }
    Ok(())
}

pub fn json_bytes(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(usize::MAX, |json| json.len())
}

pub fn check_environment(env: &Environment, before: &Environment) -> Result<(), TooLarge> {
    fn sizes(env: &Environment) -> impl Iterator<Item = usize> {
        env.iter().map(|(name, value)| name.len() + "=".len() + value.expose().len())
    }
    ENVIRONMENT.check_change("`env`", sizes(env).sum(), sizes(before).sum())?;
    ARGUMENT.check_change("one variable of `env`", sizes(env).max().unwrap_or(0), sizes(before).max().unwrap_or(0))
}

pub fn check_about(about: &About, before: &About) -> Result<(), TooLarge> {
    DESCRIPTION.check_change("`description`", about.description.len(), before.description.len())?;
    let labels = "`tags`, `logo`, `model_params` and the other labels together";
    SETTINGS.check_change(labels, json_bytes(&about.labels), json_bytes(&before.labels))?;
    check_environment(&about.env, &before.env)
}

/// All but its [`About`].
pub fn check_model(model: &Model, before: &Model) -> Result<(), TooLarge> {
    let check = |limit: Limit, what, size: fn(&Model) -> usize| limit.check_change(what, size(model), size(before));
    check(TEXT, "`encryption_key`", |model| model.encryption_key.expose().len())?;
    check(TEXT, "`metric`", |model| model.metric.as_ref().map_or(0, String::len))?;
    check(IDS, "`train_datasets`", |model| model.datasets.train.len())?;
    check(IDS, "`pretrained`", |model| model.pretrained.len())?;
    check(IDS, "`checkpoint_epochs`", |model| model.checkpoint.epochs.len())?;
    check(SETTINGS, "the AutoML settings", |model| json_bytes(&model.automl))
}
