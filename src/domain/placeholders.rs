//! `{{results}}` and its like, in a command's arguments and in variables.

use std::collections::BTreeMap;

/// Each family, and what gives a job its members.
const FAMILIES: [(&str, &str); 4] = [
    ("datasets", "A dataset is named in `datasets` (`--dataset NAME=DATASET`)"),
    ("params", "Parameters come from a search's `space` (`--param NAME=VALUES`)"),
    ("parent", "`{{parent}}` is the folder of the job in `after` or `from`"),
    ("results", "`{{results}}` is the job's own folder"),
];

/// Values by what stands between the braces, such as `datasets.train`.
pub struct Placeholders(pub BTreeMap<String, String>);

impl Placeholders {
    /// Braces around anything else are left alone, and a value is never searched for more.
    pub fn fill(&self, text: &str) -> Result<String, String> {
        let (mut filled, mut rest) = (String::new(), text);
        while let Some((before, after)) = rest.split_once("}}") {
            rest = after;
            let found = before.rsplit_once("{{").and_then(|(start, name)| Some((start, name, advice_for(name)?)));
            match found {
                Some((start, name, advice)) => {
                    let value = self.0.get(name).ok_or_else(|| self.unknown(name, advice))?;
                    filled.extend([start, value]);
                }
                None => filled.extend([before, "}}"]),
            }
        }
        Ok(filled + rest)
    }

    fn unknown(&self, name: &str, advice: &str) -> String {
        let braced = |name: &str| ["{{", &name[..name.floor_char_boundary(200)], "}}"].concat();
        let known: Vec<_> = self.0.keys().map(|name| braced(name)).collect();
        format!("this job has no {}; it has {}. {advice}", braced(name), known.join(", "))
    }
}

/// `None` if the name is of no family of ours.
fn advice_for(name: &str) -> Option<&'static str> {
    let family = name.split_once('.').map_or(name, |(family, _)| family);
    FAMILIES.iter().find(|(known, _)| *known == family).map(|(_, advice)| *advice)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(text: &str) -> Result<String, String> {
        let values = [("results", "/r"), ("params.train.lr", "0.1"), ("params.odd", "{{results}}")];
        Placeholders(values.map(|(name, value)| (name.to_owned(), value.to_owned())).into()).fill(text)
    }

    #[test]
    fn known_names_are_filled_once_wherever_they_stand() {
        assert_eq!(fill("--out={{results}}/é{{params.train.lr}}").unwrap(), "--out=/r/é0.1");
        assert_eq!(fill(r#"{"a":{"lr":{{params.train.lr}}}}"#).unwrap(), r#"{"a":{"lr":0.1}}"#);
        assert_eq!(fill("{{{results}}} {{params.odd}}").unwrap(), "{/r} {{results}}");
    }

    #[test]
    fn other_braces_are_left_alone() {
        for text in ["{{.Id}}", "{{ results }}", "{{resultset}}", "{results}", "{{results", "}}{{", "{{}}", "${{x}}}"] {
            assert_eq!(fill(text).unwrap(), text);
        }
    }

    #[test]
    fn an_unknown_name_of_a_family_is_refused_with_the_known_ones() {
        for text in ["{{params.lr}}", "{{datasets.data}}", "{{parent}}", "{{results.dir}}", "{{params}}"] {
            let refusal = fill(text).unwrap_err();
            assert!(refusal.contains(text) && refusal.contains("{{params.train.lr}}, {{results}}"), "{refusal}");
        }
    }
}
