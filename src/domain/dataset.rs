//! Datasets: a folder of files, with a type and format that say what is expected in it.

use serde::{Deserialize, Serialize};

use super::{
    about::About,
    ids::{DatasetId, UserId},
    time::Timestamp,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dataset {
    pub id: DatasetId,
    pub owner: UserId,
    pub about: About,
    pub kind: String,
    pub format: String,
    /// The TAO release that defines its formats and actions.
    pub release: String,
    /// Whether any data has ever arrived.
    pub filled: bool,
    /// Data is on its way in. Read from the uploads, not stored.
    #[serde(skip)]
    pub arriving: bool,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
}

/// The type of a dataset that is just files, with no expected layout and no actions.
pub const PLAIN_FILES: &str = "files";
