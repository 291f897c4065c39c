//! Something wrong with a dataset's file, as the server reports it and the command line reads it.

use serde::{Deserialize, Serialize};

/// The clients know an image that was left out by these two openings.
pub const UNREADABLE: &str = "the image cannot be read";
pub const UNREAD_KIND: &str = "images of this kind are not read";
/// How the refusal of labels for another task ends.
pub const OTHER_TYPE: &str = "make the dataset with that type, or with none";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Problem {
    /// `.` for the dataset as a whole.
    pub file: String,
    pub problem: String,
}

impl Problem {
    /// Whether its file is an image that not even an inference gets.
    pub fn is_unusable_image(&self) -> bool {
        [UNREADABLE, UNREAD_KIND].iter().any(|opening| self.problem.starts_with(opening))
    }
}
