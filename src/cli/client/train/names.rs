//! What datasets, models and their folders are called. A name that is taken gets a number: `pets`, `pets-2`, `pets-3`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use super::super::{
    http::{Client, read},
    pack::own_name,
};
use crate::sys::names::{archive_stem, check_relative_name};

pub const RESULTS: &str = "taod-results";

#[derive(Deserialize)]
pub struct Model {
    pub id: String,
    pub name: String,
    description: String,
    pub network: String,
    pub release: String,
    pub train_datasets: Vec<String>,
    pub inference_dataset: Option<String>,
    pub encryption_key: Option<String>,
}

impl Model {
    /// The JSON that follows `opening` in its description.
    pub fn settings(&self, opening: &str) -> Option<Value> {
        serde_json::from_str(self.description.strip_prefix(opening)?).ok()
    }
}

/// Newest first.
pub async fn own_models(client: &Client, me: &str) -> Result<Vec<Model>> {
    read(&client.get("models", &[("owner", me.to_owned())]).await?["models"])
}

pub fn checked(name: &str) -> Result<String, &'static str> {
    let is_plain = check_relative_name(name).is_ok() && !name.contains('/');
    is_plain.then(|| name.to_owned()).ok_or("it also names a folder, so it cannot be empty, `.` or `..`, or hold `/`")
}

/// A folder's name, or a file's without its extension.
pub fn base(path: &Path) -> String {
    let name = own_name(path);
    let stem = archive_stem(&name).or_else(|| Path::new(&name).file_stem()?.to_str()).filter(|_| !path.is_dir());
    stem.unwrap_or(&name).to_owned()
}

/// Where a model's files go by default.
pub fn folder(model: &str) -> PathBuf {
    Path::new(RESULTS).join(as_folder(model))
}

/// A name from the server may be anything.
pub fn as_folder(name: &str) -> String {
    checked(&name.replace('/', "-")).unwrap_or_else(|_| "unnamed".to_owned())
}

pub fn free(wanted: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let mut name = wanted.to_owned();
    for number in 2_u64.. {
        if !is_taken(&name) {
            break;
        }
        name = format!("{wanted}-{number}");
    }
    name
}

/// Which of the names that [`free`] may give for `wanted` this is, from 1.
pub fn number_in(name: &str, wanted: &str) -> Option<u64> {
    match name.strip_prefix(wanted)? {
        "" => Some(1),
        rest => rest.strip_prefix('-')?.parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_taken_name_gets_the_first_free_number() {
        assert_eq!(free("pets", |name| ["pets", "pets-2", "pets-4"].contains(&name)), "pets-3");
        let numbers = ["pets", "pets-3", "pets-new", "pets3"].map(|name| number_in(name, "pets"));
        assert_eq!(numbers, [Some(1), Some(3), None, None]);
    }

    #[test]
    fn a_name_stays_inside_the_results() {
        assert_eq!(["a/b", "..", ""].map(as_folder), ["a-b", "unnamed", "unnamed"]);
        assert_eq!(["x/pets.v2.tar.gz", "cat.1.JPG"].map(|path| base(Path::new(path))), ["pets.v2", "cat.1"]);
    }
}
