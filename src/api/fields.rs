//! Changing and showing an object's fields, in the ways that every API shares.

use std::collections::BTreeMap;

use crate::domain::{about::Environment, ids::UserId, secret::HIDDEN, user::Caller};

pub type Variables = BTreeMap<String, String>;

/// A field that a request leaves out keeps its value.
pub fn set<T>(field: &mut T, value: Option<T>) {
    if let Some(value) = value {
        *field = value;
    }
}

/// Values are shown to their owner alone.
pub fn variables(env: &Environment, caller: &Caller, owner: UserId) -> Variables {
    let shown = |value| if caller.user.id == owner { value } else { HIDDEN };
    env.iter().map(|(name, value)| (name.clone(), shown(value.expose()).to_owned())).collect()
}

/// Replaces them all, but an admin who sends back what [`variables`] showed does not wipe the owner's values.
pub fn set_variables(env: &mut Environment, sent: Option<Variables>) {
    let Some(sent) = sent else { return };
    let mut before = std::mem::take(env);
    for (name, value) in sent {
        let kept = before.remove(&name).filter(|_| value == HIDDEN);
        env.insert(name, kept.unwrap_or_else(|| value.into()));
    }
}
