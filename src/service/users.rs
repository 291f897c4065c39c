//! Accounts, keys and logins.

use std::{
    net::IpAddr,
    sync::PoisonError,
    time::{Duration, Instant},
};

use serde::{Deserialize, Deserializer};
use sha2::{Digest, Sha256};

use super::{Error, Result, Service, require_admin};
use crate::{
    domain::{
        about::check_name,
        ids::{KeyId, UserId},
        secret::Secret,
        time::Timestamp,
        user::{Caller, Key, User},
    },
    store::{self, Session},
};

const ADMIN: &str = "admin";
const ENVIRONMENT_KEY: &str = "TAOD_ADMIN_KEY";

/// Fields that are left out keep their value.
#[derive(Debug, Default, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct UserChanges {
    pub admin: Option<bool>,
    pub trusted: Option<bool>,
    pub disabled: Option<bool>,
    /// Null returns to the server's default.
    #[serde(default, deserialize_with = "nullable")]
    pub max_gpus: Option<Option<u32>>,
    /// Null returns to the server's default.
    #[serde(default, deserialize_with = "nullable")]
    pub max_queued: Option<Option<u32>>,
}

/// Tells a field that is null, `Some(None)`, from one that is left out.
pub fn nullable<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    field: D,
) -> std::result::Result<Option<Option<T>>, D::Error> {
    Option::deserialize(field).map(Some)
}

impl UserChanges {
    fn apply(self, user: User) -> User {
        User {
            admin: self.admin.unwrap_or(user.admin),
            trusted: self.trusted.unwrap_or(user.trusted),
            disabled: self.disabled.unwrap_or(user.disabled),
            max_gpus: self.max_gpus.unwrap_or(user.max_gpus),
            max_queued: self.max_queued.unwrap_or(user.max_queued),
            ..user
        }
    }
}

/// Only characters that survive a URL, a shell and the INI file in which NVIDIA's clients keep it.
fn random_secret() -> Secret {
    format!("taod_{}", hex::encode(rand::random::<[u8; 24]>())).into()
}

/// Secrets are random, so a fast hash is enough.
fn hash(secret: &str) -> String {
    hex::encode(Sha256::digest(secret))
}

/// `None` if the secret has been used before.
async fn add_key(session: &mut Session, user: UserId, name: &str, secret: &Secret) -> store::Result<Option<Key>> {
    let key = Key { id: KeyId::random(), name: name.to_owned(), created_at: Timestamp::now() };
    Ok(session.insert_key(user, &key, &hash(secret.expose())).await?.then_some(key))
}

/// Creates `admin` on the first start, and gives its key if that had to be made up. On a later start, a new
/// `TAOD_ADMIN_KEY` replaces the previous one, which is the way back in when every key is lost.
pub async fn install_admin(session: &mut Session, chosen: Option<&Secret>) -> store::Result<Option<Secret>> {
    let created = session.insert_user(&User { admin: true, ..User::new(ADMIN.to_owned()) }).await?;
    let Some(admin) = session.user_named(ADMIN).await? else { return Ok(None) };
    match chosen {
        Some(secret) => {
            let earlier = session.keys(admin.id).await?;
            if add_key(session, admin.id, ENVIRONMENT_KEY, secret).await?.is_some() {
                session.update_user(&User { admin: true, disabled: false, ..admin }).await?;
                for key in earlier.iter().filter(|key| key.name == ENVIRONMENT_KEY) {
                    session.revoke_key(key.id).await?;
                }
            }
            Ok(None)
        }
        None if created => {
            let secret = random_secret();
            add_key(session, admin.id, "admin.key", &secret).await?;
            Ok(Some(secret))
        }
        None => Ok(None),
    }
}

impl Service {
    pub async fn authenticate(&self, secret: &str, from: IpAddr) -> Result<Caller> {
        let (hash, limit) = (hash(secret), self.config.limits.max_failed_logins);
        let guesses = || self.guesses.lock().unwrap_or_else(PoisonError::into_inner);
        if !guesses().may_try(from, &hash, limit, Instant::now()) {
            let message = format!("{limit} wrong keys came from {from} (`limits.max_failed_logins`); wait a minute");
            return Err(Error::OverLimit(message));
        }
        let Some(caller) = self.store.read().caller(&hash).await? else {
            guesses().failed(from, &hash, Instant::now());
            return Err(Error::Unauthorized("the key is unknown or revoked, or its user is disabled".to_owned()));
        };
        if caller.expires_at.is_some_and(|at| at < Timestamp::now()) {
            return Err(Error::Unauthorized("the login has expired; sign in again".to_owned()));
        }
        guesses().worked(&hash);
        Ok(caller)
    }

    /// For a request with no key, where the configuration names a user for those.
    pub async fn anonymous_caller(&self, name: &str) -> Result<Caller> {
        let user = self.store.read().user_named(name).await?.filter(|user| !user.disabled);
        let missing =
            || Error::Unauthorized(format!("send a key: `anonymous_user` {name:?} does not exist or is disabled"));
        Ok(Caller { user: user.ok_or_else(missing)?, key: KeyId(uuid::Uuid::nil()), release: None, expires_at: None })
    }

    /// Trades a key for a token that lasts as long as the key, and no longer than `lifetime`. Earlier tokens keep working.
    pub async fn login(
        &self,
        key: &str,
        from: IpAddr,
        release: Option<String>,
        lifetime: Option<Duration>,
    ) -> Result<(User, Secret)> {
        let caller = self.authenticate(key, from).await?;
        let expires_at =
            lifetime.map(|lifetime| Timestamp::now() + lifetime).into_iter().chain(caller.expires_at).min();
        let caller = Caller { release, expires_at, ..caller };
        let token = random_secret();
        let mut session = self.store.write().await?;
        session.insert_token(&caller, &hash(token.expose())).await?;
        session.commit().await?;
        Ok((caller.user, token))
    }

    /// Ends one login. A key that is given in place of a token is left as it is.
    pub async fn logout(&self, token: &str) -> Result<()> {
        let mut session = self.store.write().await?;
        session.delete_token(&hash(token)).await?;
        Ok(session.commit().await?)
    }

    pub async fn create_user(&self, caller: &Caller, name: String, changes: UserChanges) -> Result<(User, Secret)> {
        require_admin(caller, "create users")?;
        check_name("name", &name).map_err(Error::Invalid)?;
        if name.is_empty() || name.trim() != name || name.contains(char::is_control) {
            let message = "`name` must not be empty, begin or end with a space, or hold control characters";
            return Err(Error::Invalid(message.to_owned()));
        }
        let (user, secret) = (changes.apply(User::new(name)), random_secret());
        let mut session = self.store.write().await?;
        if !session.insert_user(&user).await? {
            return Err(Error::Conflict(format!("there is already a user named {:?}; choose another name", user.name)));
        }
        add_key(&mut session, user.id, "first", &secret).await?;
        session.commit().await?;
        Ok((user, secret))
    }

    /// Everyone for an admin; otherwise the caller alone.
    pub async fn users(&self, caller: &Caller) -> Result<Vec<User>> {
        if caller.user.admin { Ok(self.store.read().users().await?) } else { Ok(vec![caller.user.clone()]) }
    }

    pub async fn user(&self, caller: &Caller, id: UserId) -> Result<User> {
        let user = self.store.read().user(id).await?;
        user.filter(|_| caller.user.acts_for(id)).ok_or_else(|| Error::missing("user", id))
    }

    pub async fn update_user(&self, caller: &Caller, id: UserId, changes: UserChanges) -> Result<User> {
        require_admin(caller, "change users")?;
        let mut session = self.store.write().await?;
        let user = changes.apply(session.lock_user(id).await?.ok_or_else(|| Error::missing("user", id))?);
        if id == caller.user.id && (user.disabled || !user.admin) {
            return Err(Error::Conflict("you cannot disable or demote yourself; ask another admin".to_owned()));
        }
        session.update_user(&user).await?;
        session.commit().await?;
        Ok(user)
    }

    pub async fn keys(&self, caller: &Caller, user: UserId) -> Result<Vec<Key>> {
        self.user(caller, user).await?;
        Ok(self.store.read().keys(user).await?)
    }

    pub async fn create_key(&self, caller: &Caller, user: UserId, name: &str) -> Result<(Key, Secret)> {
        self.user(caller, user).await?;
        check_name("name", name).map_err(Error::Invalid)?;
        let secret = random_secret();
        let mut session = self.store.write().await?;
        let key = add_key(&mut session, user, name, &secret).await?;
        session.commit().await?;
        Ok((key.ok_or_else(|| anyhow::anyhow!("a random key was not unique"))?, secret))
    }

    pub async fn revoke_key(&self, caller: &Caller, user: UserId, id: KeyId) -> Result<Key> {
        self.user(caller, user).await?;
        let mut session = self.store.write().await?;
        session.lock_user(user).await?;
        let keys = session.keys(user).await?;
        let key = keys.iter().find(|key| key.id == id).ok_or_else(|| Error::missing("key", id))?;
        if keys.len() == 1 && user == caller.user.id && caller.user.admin {
            return Err(Error::Conflict("this is your only key; add another before revoking it".to_owned()));
        }
        session.revoke_key(id).await?;
        session.commit().await?;
        Ok(key.clone())
    }
}
