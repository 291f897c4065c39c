//! Workspaces: a bucket and its credentials, from 5.5 on.

use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::{
    Dialect,
    about::{AboutFields, AboutView, label, store_labels},
    call::{Call, Result, created, invalid, ok, say},
    listing::{self, Listed},
    selection::Facets,
};
use crate::{
    api::long_list::Items,
    domain::{
        about::About,
        ids::WorkspaceId,
        workspace::{Provider, Workspace},
    },
    service::{self, NewBucket},
};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = TaoCloudType)]
enum CloudType {
    Aws,
    Seaweedfs,
    Azure,
    /// Its S3 or Azure bucket is used; jobs still run in this server's pools.
    Lepton,
    /// This and the next two have no bucket: results stay on the server.
    SelfHosted,
    Slurm,
    Huggingface,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = TaoWorkspaceFields)]
pub struct WorkspaceFields {
    /// Required at creation.
    cloud_type: Option<CloudType>,
    /// Checked against the storage, stored encrypted, and never shown. A change must give all of them again.
    cloud_specific_details: Option<Details>,
    #[serde(flatten)]
    about: AboutFields,
}

#[derive(Default, Deserialize, ToSchema)]
#[schema(as = TaoCloudDetails)]
struct Details {
    cloud_bucket_name: Option<String>,
    cloud_region: Option<String>,
    endpoint_url: Option<String>,
    access_key: Option<String>,
    /// Not for Azure.
    secret_key: Option<String>,
    /// For Azure.
    account_name: Option<String>,
}

impl Details {
    fn bucket(self, cloud: CloudType) -> Result<Option<NewBucket>> {
        let filled = |value: Option<String>| value.filter(|value| !value.is_empty());
        let required = |name: &str, value| {
            filled(value).ok_or_else(|| invalid(format!("`cloud_specific_details` needs `{name}`")))
        };
        let provider = match cloud {
            CloudType::Azure => Provider::Azure,
            CloudType::Lepton if self.account_name.is_some() => Provider::Azure,
            CloudType::Aws | CloudType::Seaweedfs | CloudType::Lepton => Provider::S3,
            CloudType::SelfHosted | CloudType::Slurm | CloudType::Huggingface => return Ok(None),
        };
        let (key_id, secret) = match provider {
            Provider::S3 => (required("access_key", self.access_key)?, required("secret_key", self.secret_key)?),
            Provider::Azure => (required("account_name", self.account_name)?, required("access_key", self.access_key)?),
        };
        let endpoint = match cloud {
            // Without one, its credentials would be sent to Amazon.
            CloudType::Seaweedfs => Some(required("endpoint_url", self.endpoint_url)?),
            _ => filled(self.endpoint_url),
        };
        let (name, region) = (required("cloud_bucket_name", self.cloud_bucket_name)?, filled(self.cloud_region));
        Ok(Some(NewBucket { provider, name, region, endpoint, key_id: key_id.into(), secret: secret.into() }))
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = TaoWorkspace)]
pub struct WorkspaceView {
    id: WorkspaceId,
    cloud_type: CloudType,
    #[serde(flatten)]
    about: AboutView,
}

impl WorkspaceView {
    fn new(call: &Call, workspace: &Workspace) -> Self {
        let Workspace { id, owner, about, created_at, updated_at, .. } = workspace;
        Self {
            id: *id,
            cloud_type: cloud_type(workspace),
            about: AboutView::new(call, about, *owner, *created_at, *updated_at),
        }
    }
}

fn cloud_type(workspace: &Workspace) -> CloudType {
    let plain = match workspace.bucket.as_ref().map(|bucket| bucket.provider) {
        Some(Provider::S3) => CloudType::Aws,
        Some(Provider::Azure) => CloudType::Azure,
        None => CloudType::SelfHosted,
    };
    label(&workspace.about.labels, "cloud_type", plain)
}

impl Listed for Workspace {
    fn facets(&self, _: Dialect) -> Facets<'_> {
        Facets {
            cloud_type: json!(cloud_type(self)).as_str().map(str::to_owned),
            ..Facets::new(self.id.0, &self.about, self.owner, self.created_at, self.updated_at)
        }
    }

    async fn show(call: &Call, workspaces: Vec<Self>) -> service::Result<Items> {
        Items::of(workspaces.iter().map(|workspace| WorkspaceView::new(call, workspace)))
    }
}

pub async fn list(call: Call) -> Result<Response> {
    listing::reply_with(&call, "workspaces", call.workspaces().list().await?).await
}

pub async fn create(mut call: Call) -> Result<Response> {
    let fields: WorkspaceFields = call.json().await?;
    let cloud = fields
        .cloud_type
        .ok_or_else(|| invalid("`cloud_type` is required: aws, azure, or self_hosted for no bucket"))?;
    let mut about = About { name: "My Workspace".to_owned(), ..About::default() };
    fields.about.apply(&mut about);
    store_labels(&mut about, json!({"cloud_type": cloud}));
    let bucket = fields.cloud_specific_details.unwrap_or_default().bucket(cloud)?;
    created(WorkspaceView::new(&call, &call.workspaces().create(about, bucket).await?))
}

pub async fn show(call: Call) -> Result<Response> {
    ok(WorkspaceView::new(&call, &call.workspaces().get(call.id("workspace")?).await?))
}

pub async fn update(mut call: Call) -> Result<Response> {
    let before = call.workspaces().get(call.id("workspace")?).await?;
    let fields: WorkspaceFields = call.json().await?;
    let cloud = fields.cloud_type.unwrap_or_else(|| cloud_type(&before));
    let details = fields.cloud_specific_details.or_else(|| (cloud != cloud_type(&before)).then(Details::default));
    let bucket = details.map(|details| details.bucket(cloud)).transpose()?;
    let edit = |about: &mut About| {
        fields.about.apply(about);
        store_labels(about, json!({"cloud_type": cloud}));
    };
    ok(WorkspaceView::new(&call, &call.workspaces().update(before.id, bucket, edit).await?))
}

pub async fn delete(call: Call) -> Result<Response> {
    say(format!("deleted workspace {}", call.workspaces().delete(call.id("workspace")?).await?.id))
}
