//! The models that training can start from. Publishing adds to this server's own list, not to NGC's.

use axum::response::Response;
use serde::Deserialize;
use serde_json::json;
use utoipa::ToSchema;

use super::{
    Dialect,
    about::store_labels,
    call::{Call, Result, say},
    listing,
};
use crate::{
    catalog::ALIASES,
    domain::{about::About, filter::List, model::Model},
};

/// The catalogue's, of the release that a new model of the network in the query would have.
pub fn built_in(call: &Call) -> Vec<Model> {
    let network = call.value("network_arch").or(call.value("arch"));
    let release = network.map_or_else(|| call.release().to_owned(), |network| call.release_with(network));
    let mut models = call.networks().pretrained(&release);
    // TAO 4.0's notebooks look for them under the networks' old names.
    if call.dialect == Dialect::User {
        for (old, new) in ALIASES {
            let renamed = models.iter().filter(|model| model.network == new);
            models.extend(renamed.map(|model| Model { network: old.to_owned(), ..model.clone() }).collect::<Vec<_>>());
        }
    }
    models
}

pub async fn list(call: Call) -> Result<Response> {
    let built_in = built_in(&call);
    listing::reply(call, "experiments", built_in, List::PublishedModels).await
}

#[derive(Deserialize, ToSchema)]
#[schema(as = TaoPublication)]
pub struct Publication {
    display_name: Option<String>,
    description: Option<String>,
}

pub async fn publish(mut call: Call) -> Result<Response> {
    let job = call.job().await?;
    let Publication { display_name, description } = call.json().await?;
    let (name, description) = (display_name.unwrap_or(job.name), description.unwrap_or_default());
    let mut about = About { name, description, ..About::default() };
    store_labels(&mut about, json!({"ngc_path": format!("taod/published:{}", job.id), "is_ptm_backbone": false}));
    let model = call.models().publish(job.id, about).await?;
    let audience = if model.about.public { "every user" } else { "you alone, since only trusted users publish to all" };
    say(format!("published on this server as base model {}, for {audience}", model.id))
}

/// Works after the job itself has been deleted.
pub async fn withdraw(call: Call) -> Result<Response> {
    say(format!("removed base model {}", call.models().withdraw(call.id("job")?).await?.id))
}
