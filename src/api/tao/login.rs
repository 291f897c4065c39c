//! Trading a key for a token. The key goes where NVIDIA's clients put their NGC key.

use std::{net::IpAddr, sync::Arc};

use axum::{
    RequestExt,
    extract::{Path, Request},
    response::Response,
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::call::{Result, created, invalid, ok, parse};
use crate::{
    api::extract::{parse_json, peer, read_login},
    domain::ids::UserId,
    service::Service,
};

#[derive(Deserialize, ToSchema)]
#[schema(as = TaoLogin)]
pub struct Login {
    /// From clients up to 5.5.
    ngc_api_key: Option<String>,
    /// From clients of 6.0 on.
    ngc_key: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = TaoIdentity)]
pub struct Identity {
    user_id: UserId,
    /// Lasts as long as the key.
    token: String,
    user_name: String,
    /// Always empty.
    user_email: &'static str,
}

async fn identity(service: &Service, key: &str, from: IpAddr, release: Option<String>) -> Result<Identity> {
    let (user, token) = service.login(key, from, release, None).await?;
    Ok(Identity { user_id: user.id, token: token.expose().to_owned(), user_name: user.name, user_email: "" })
}

pub async fn with_key_in_path(service: Arc<Service>, mut request: Request) -> Result<Response> {
    let from = peer(request.extensions());
    let Path(key) = request.extract_parts::<Path<String>>().await.map_err(|_| invalid("the key is not UTF-8"))?;
    ok(identity(&service, &key, from, None).await?)
}

pub async fn with_key_in_body(service: Arc<Service>, request: Request) -> Result<Response> {
    let from = peer(request.extensions());
    match parse(&parse_json(&read_login(request.into_body()).await?)?)? {
        // The field's name is all that tells a 6.x client from a 5.5 one, and they expect different specs.
        Login { ngc_key: Some(key), .. } => {
            ok(identity(&service, &key, from, Some(service.tao_settings().releases.v2.clone())).await?)
        }
        Login { ngc_api_key: Some(key), .. } => created(identity(&service, &key, from, None).await?),
        _ => Err(invalid("send your key as `ngc_api_key` or `ngc_key`")),
    }
}
