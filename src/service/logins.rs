//! Keys and tokens, by which a request gets its caller.

use std::{
    net::IpAddr,
    sync::{Arc, PoisonError},
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use sha2::{Digest, Sha256};

use super::{Access, Error, Result, Service};
use crate::{
    domain::{
        ids::{KeyId, UserId},
        secret::Secret,
        time::Timestamp,
        user::{Caller, Key, User},
    },
    store::{self, Session},
};

const ADMIN: &str = "admin";

const ENVIRONMENT_KEY: &str = "TAOD_ADMIN_KEY";

/// Only characters that survive a URL, a shell and the INI file in which NVIDIA's clients keep it.
pub(super) fn random_secret() -> Secret {
    format!("taod_{}", hex::encode(rand::random::<[u8; 24]>())).into()
}

/// Secrets are random, so a fast hash is enough.
fn hash(secret: &str) -> String {
    hex::encode(Sha256::digest(secret))
}

/// `None` if the secret has been used before.
pub(super) async fn add_key(
    session: &mut Session,
    user: UserId,
    name: &str,
    secret: &Secret,
) -> store::Result<Option<Key>> {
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
    pub async fn authenticate(self: &Arc<Self>, secret: &str, from: IpAddr) -> Result<Access> {
        let hash = hash(secret);
        Ok(Access { caller: self.caller(&hash, from).await?, service: self.clone(), secret_hash: Some(hash) })
    }

    fn caller<'a>(&'a self, hash: &'a str, from: IpAddr) -> BoxFuture<'a, Result<Caller>> {
        Box::pin(async move {
            let limit = self.engine.config.limits.max_failed_logins;
            let guesses = || self.guesses.lock().unwrap_or_else(PoisonError::into_inner);
            if !guesses().may_try(from, hash, limit, Instant::now()) {
                let message =
                    format!("{limit} wrong keys came from {from} (`limits.max_failed_logins`); wait a minute");
                return Err(Error::OverLimit(message));
            }
            let Some(caller) = self.engine.store.read().caller(hash).await? else {
                guesses().failed(from, hash, Instant::now());
                return Err(Error::Unauthorized("the key is unknown or revoked, or its user is disabled".to_owned()));
            };
            if caller.expires_at.is_some_and(|at| at < Timestamp::now()) {
                return Err(Error::Unauthorized("the login has expired; sign in again".to_owned()));
            }
            guesses().worked(hash);
            Ok(caller)
        })
    }

    /// For a request with no key, where the configuration names a user for those.
    pub async fn anonymous(self: &Arc<Self>, name: &str) -> Result<Access> {
        let user = self.engine.store.read().user_named(name).await?.filter(|user| !user.disabled);
        let missing =
            || Error::Unauthorized(format!("send a key: `anonymous_user` {name:?} does not exist or is disabled"));
        let caller =
            Caller { user: user.ok_or_else(missing)?, key: KeyId(uuid::Uuid::nil()), release: None, expires_at: None };
        Ok(Access { caller, service: self.clone(), secret_hash: None })
    }

    /// Trades a key for a token that lasts as long as the key, and no longer than `lifetime`. Earlier tokens keep working.
    pub async fn login(
        &self,
        key: &str,
        from: IpAddr,
        release: Option<String>,
        lifetime: Option<Duration>,
    ) -> Result<(User, Secret)> {
        let caller = self.caller(&hash(key), from).await?;
        let expires_at =
            lifetime.map(|lifetime| Timestamp::now() + lifetime).into_iter().chain(caller.expires_at).min();
        let caller = Caller { release, expires_at, ..caller };
        let token = random_secret();
        let mut session = self.engine.store.write().await?;
        session.insert_token(&caller, &hash(token.expose())).await?;
        session.commit().await?;
        Ok((caller.user, token))
    }

    /// Ends one login. A key that is given in place of a token is left as it is.
    pub async fn logout(&self, token: &str) -> Result<()> {
        let mut session = self.engine.store.write().await?;
        session.delete_token(&hash(token)).await?;
        session.commit().await?;
        self.announce_lost_access();
        Ok(())
    }

    /// Has each open stream check its caller at once.
    pub(super) fn announce_lost_access(&self) {
        self.lost_access.send_replace(());
    }
}

impl Access {
    /// The same caller with the rights that they have now, for a reply that lasts.
    pub(super) async fn renewed(&self) -> Result<Self> {
        let Some(hash) = &self.secret_hash else { return self.service.anonymous(&self.caller.user.name).await };
        let caller = self.service.engine.store.read().caller(hash).await?;
        let caller = caller.filter(|caller| caller.expires_at.is_none_or(|at| at >= Timestamp::now()));
        let ended = || Error::Unauthorized("the key has been revoked, or the login has ended".to_owned());
        Ok(Self { caller: caller.ok_or_else(ended)?, ..self.clone() })
    }
}
