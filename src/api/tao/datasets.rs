//! Datasets, and uploads to them.

use axum::{
    extract::{FromRequest, Multipart, Request},
    http::StatusCode,
    response::Response,
};
use futures_util::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::{
    Dialect,
    about::{AboutFields, AboutView, label, set, store_labels},
    call::{Call, Message, Refusal, Result, created, invalid, ok},
    job_view::{self, Jobs},
    listing,
};
use crate::{
    domain::{about::About, dataset::Dataset, ids::DatasetId, job::Subject},
    service::{Error, NewDataset},
};

#[derive(Deserialize, ToSchema)]
#[schema(as = TaoDatasetFields)]
pub struct DatasetFields {
    /// Required at creation, and then fixed.
    #[serde(rename = "type")]
    kind: Option<String>,
    /// Fixed at creation.
    format: Option<String>,
    /// Stored and shown again. What a dataset is used for is said by the model or the job.
    use_for: Option<Vec<String>>,
    #[serde(flatten)]
    about: AboutFields,
}

impl DatasetFields {
    fn describe(self, about: &mut About) {
        self.about.apply(about);
        store_labels(about, json!({"use_for": self.use_for}));
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = TaoDataset)]
pub struct DatasetView {
    id: DatasetId,
    #[serde(rename = "type")]
    kind: String,
    format: String,
    #[serde(flatten)]
    about: AboutView,
    use_for: Vec<String>,
    /// `not_present`, `in_progress` or `present`; from 5.5, `starting`, `in_progress`, `pull_complete` or
    /// `invalid_pull`.
    status: &'static str,
    actions: Vec<String>,
    /// Left out of lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    jobs: Option<Jobs>,
}

impl DatasetView {
    fn new(call: &Call, dataset: Dataset, jobs: Option<Jobs>) -> Self {
        let pulls = call.dialect >= Dialect::Orgs;
        let status = match dataset {
            Dataset { arriving: true, .. } => "in_progress",
            Dataset { filled: true, .. } if pulls => "pull_complete",
            Dataset { filled: true, .. } => "present",
            _ if pulls => "starting",
            _ => "not_present",
        };
        let actions = call.service.network_of_dataset(&dataset).map(|kind| kind.action_names_for(&dataset.format));
        Self {
            id: dataset.id,
            about: AboutView::new(call, &dataset.about, dataset.owner, dataset.created_at, dataset.updated_at),
            use_for: label(&dataset.about.labels, "use_for", Vec::new()),
            kind: dataset.kind,
            format: dataset.format,
            status,
            actions: actions.unwrap_or_default(),
            jobs,
        }
    }

    async fn with_jobs(call: &Call, dataset: Dataset) -> Result<Self> {
        let reports = job_view::reports_of(call, Subject::Dataset(dataset.id)).await?;
        Ok(Self::new(call, dataset, Some(Jobs::new(call, &reports))))
    }
}

pub async fn list(call: Call) -> Result<Response> {
    let datasets = call.service.datasets(&call.caller).await?;
    let views: Vec<_> = datasets.into_iter().map(|dataset| DatasetView::new(&call, dataset, None)).collect();
    listing::reply(&call, "datasets", &views)
}

pub async fn create(mut call: Call) -> Result<Response> {
    let mut fields: DatasetFields = call.json().await?;
    let kind = fields.kind.take().ok_or_else(|| invalid("`type` is required, such as image_classification"))?;
    let about = About { name: "My Dataset".to_owned(), description: "My TAO Dataset".to_owned(), ..About::default() };
    let mut new = NewDataset { about, kind, format: fields.format.take(), release: Some(call.release().to_owned()) };
    fields.describe(&mut new.about);
    let dataset = call.service.create_dataset(&call.caller, new).await?;
    created(DatasetView::new(&call, dataset, Some(Jobs::new(&call, &[]))))
}

pub async fn show(call: Call) -> Result<Response> {
    let dataset = call.service.dataset(&call.caller, call.id("dataset")?).await?;
    ok(DatasetView::with_jobs(&call, dataset).await?)
}

pub async fn update(mut call: Call) -> Result<Response> {
    let mut fields: DatasetFields = call.json().await?;
    let edit = |dataset: &mut Dataset| {
        set(&mut dataset.kind, fields.kind.take());
        set(&mut dataset.format, fields.format.take());
        fields.describe(&mut dataset.about);
        Ok(())
    };
    let dataset = call.service.update_dataset(&call.caller, call.id("dataset")?, edit).await?;
    ok(DatasetView::with_jobs(&call, dataset).await?)
}

pub async fn delete(call: Call) -> Result<Response> {
    let dataset = call.service.delete_dataset(&call.caller, call.id("dataset")?).await?;
    ok(DatasetView::new(&call, dataset, Some(Jobs::new(&call, &[]))))
}

pub async fn upload(mut call: Call) -> Result<Response> {
    const HOW: &str = "send the archive as a multipart form part named `file`, as `curl -F file=@data.tar.gz` does";
    let dataset = call.service.dataset(&call.caller, call.id("dataset")?).await?;
    let mut request = Request::new(call.take_body());
    request.headers_mut().clone_from(&call.headers);
    axum::extract::DefaultBodyLimit::disable().apply(&mut request);
    let mut form = Multipart::from_request(request, &()).await.map_err(|_| invalid(HOW))?;
    loop {
        let part = form.next_field().await.ok().flatten().ok_or_else(|| invalid(HOW))?;
        if part.name() == Some("file") {
            let bytes = part.map_err(|why| Error::Invalid(format!("the upload was cut off ({why}); send it again")));
            match call.service.upload(&call.caller, dataset.id, bytes.boxed()).await {
                Err(Error::Conflict(in_use)) => return Err(Refusal(StatusCode::CONFLICT, in_use)),
                uploaded => uploaded?,
            };
            break;
        }
    }
    // Clients and notebooks compare these exactly, spelling and all.
    let message = match call.dialect {
        Dialect::User => "Data successfully uploaded",
        _ => "Server recieved file and upload process started",
    };
    created(Message { message: message.to_owned() })
}
