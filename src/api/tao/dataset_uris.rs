//! Data that a 6.26.3 job names by URI. Each URI becomes a dataset, which later jobs that name it share.

use serde::Deserialize;
use utoipa::ToSchema;

use super::call::{Call, Result, invalid};
use crate::{
    catalog::Network,
    domain::{
        about::About,
        ids::{DatasetId, WorkspaceId},
        model::ModelDatasets,
    },
    service::{NewDataset, SourceRequest},
};

/// A bare path is in the workspace's bucket, or on the server if it has none.
#[derive(Deserialize, ToSchema)]
#[schema(as = TaoDatasetUris)]
pub struct DatasetUris {
    train_dataset_uris: Option<Vec<String>>,
    eval_dataset_uri: Option<String>,
    inference_dataset_uri: Option<String>,
    calibration_dataset_uri: Option<String>,
    /// For a job of kind `dataset`.
    dataset_type: Option<String>,
    /// By default the first that the network reads.
    dataset_format: Option<String>,
}

impl DatasetUris {
    /// Only the roles that have a URI are set.
    pub async fn for_model(
        &self,
        call: &Call,
        network: &Network,
        workspace: Option<WorkspaceId>,
    ) -> Result<ModelDatasets> {
        let kind = call.networks().catalog().dataset_type(&network.release, &network.dataset_type).map_err(invalid)?;
        let usual = network.formats.iter().find(|format| kind.formats.contains(format));
        let format = self.dataset_format.as_ref().or(usual);
        let mut datasets = ModelDatasets::default();
        for uri in self.train_dataset_uris.iter().flatten() {
            datasets.train.push(self.dataset(call, uri, &kind, format, workspace).await?);
        }
        // Networks that train on ODVG data are evaluated on COCO data, and test data needs no labels.
        let known = |name: &str| kind.formats.iter().find(|format| *format == name);
        let for_eval = if format.is_some_and(|format| format == "odvg") { known("coco") } else { format };
        let is_eval_too = self.inference_dataset_uri == self.eval_dataset_uri;
        let for_inference = known("raw").filter(|_| !is_eval_too).or(for_eval);
        for (uri, format, role) in [
            (&self.eval_dataset_uri, for_eval, &mut datasets.eval),
            (&self.inference_dataset_uri, for_inference, &mut datasets.inference),
            (&self.calibration_dataset_uri, format, &mut datasets.calibration),
        ] {
            if let Some(uri) = uri.as_ref().filter(|uri| !uri.is_empty()) {
                *role = Some(self.dataset(call, uri, &kind, format, workspace).await?);
            }
        }
        Ok(datasets)
    }

    /// The one dataset that a job of kind `dataset` works on.
    pub async fn subject(&self, call: &Call, workspace: Option<WorkspaceId>) -> Result<DatasetId> {
        let singles = [&self.eval_dataset_uri, &self.inference_dataset_uri, &self.calibration_dataset_uri];
        let uris: Vec<_> = self.train_dataset_uris.iter().flatten().chain(singles.into_iter().flatten()).collect();
        let ([uri], Some(kind)) = (&uris[..], &self.dataset_type) else {
            return Err(invalid("a job of kind dataset needs `dataset_id`, or else one URI and `dataset_type`"));
        };
        let kind = call.networks().catalog().dataset_type(call.release(), kind).map_err(invalid)?;
        self.dataset(call, uri, &kind, self.dataset_format.as_ref(), workspace).await
    }

    async fn dataset(
        &self,
        call: &Call,
        uri: &str,
        kind: &Network,
        format: Option<&String>,
        workspace: Option<WorkspaceId>,
    ) -> Result<DatasetId> {
        // A URL's query may hold a signature.
        let name = uri.split('?').next().unwrap_or(uri).trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        let about = About { name: name.chars().take(100).collect(), ..About::default() };
        let new = NewDataset {
            about,
            kind: kind.dataset_type.clone(),
            format: format.cloned(),
            release: Some(kind.release.clone()),
        };
        // What the folder must hold depends on its role, which is checked when the job starts.
        let source = SourceRequest { uri: uri.to_owned(), workspace, unpack: true, check: false, encoding: None };
        Ok(call.datasets().for_uri(new, source).await?.id)
    }
}
