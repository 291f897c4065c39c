//! Where a job runs. TAO's platforms are our pools and their GPU types.

use std::collections::BTreeMap;

use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Dialect,
    call::{Call, Result, invalid, ok},
};
use crate::service::JobRequest;

#[derive(Deserialize, ToSchema)]
#[schema(as = TaoPlacement)]
pub struct Placement {
    /// GPUs on each node. Without it, or with -1, the spec says how many.
    num_gpu: Option<i64>,
    /// A GPU type, such as `a100`.
    platform: Option<String>,
    /// An id from the list of GPU types: `<pool>` or `<pool>/<GPU type>`.
    platform_id: Option<String>,
    backend_details: Option<Backend>,
}

#[derive(Default, Deserialize, ToSchema)]
#[schema(as = TaoBackend)]
struct Backend {
    /// `slurm` picks a Slurm pool; any other, the default pool.
    backend_type: Option<String>,
    /// Either picks the pool of that name, if there is one.
    partition: Option<String>,
    cluster_name: Option<String>,
    platform_id: Option<String>,
}

impl Placement {
    pub fn apply(&self, call: &Call, request: &mut JobRequest) -> Result<()> {
        request.gpus = match self.num_gpu {
            None | Some(-1) => None,
            Some(count) => Some(
                count.try_into().map_err(|_| invalid(format!("`num_gpu` cannot be {count}; use -1, or a count")))?,
            ),
        };
        request.gpu_type.clone_from(&self.platform);
        let backend = self.backend_details.as_ref();
        if let Some(id) = self.platform_id.as_ref().or(backend.and_then(|backend| backend.platform_id.as_ref())) {
            let (pool, gpu_type) = id.split_once('/').map_or((id.as_str(), None), |(pool, kind)| (pool, Some(kind)));
            request.pool = Some(pool.to_owned());
            request.gpu_type = gpu_type.map(str::to_owned);
        } else if let Some(backend) = backend {
            request.pool = backend.pool(call)?;
        }
        Ok(())
    }
}

impl Backend {
    fn pool(&self, call: &Call) -> Result<Option<String>> {
        let pools = call.pools().executors();
        let named = [&self.partition, &self.cluster_name]
            .into_iter()
            .flatten()
            .find(|name| pools.iter().any(|(pool, _)| pool == name));
        if named.is_some() || self.backend_type.as_deref() != Some("slurm") {
            return Ok(named.cloned());
        }
        let slurm = pools.iter().find(|(_, executor)| *executor == "slurm").map(|(name, _)| Some((*name).to_owned()));
        slurm
            .ok_or_else(|| invalid("`backend_details` asks for slurm, but this server has no Slurm pool; leave it out"))
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = TaoGpuType)]
pub struct GpuType {
    /// For a job's `platform_id`.
    id: String,
    name: String,
    gpu_type: String,
    /// The pool.
    cluster: String,
    gpu_count: u32,
}

/// A map by id in version 1. The 6.26.3 command line can print only a list.
pub async fn gpu_types(call: Call) -> Result<Response> {
    if call.segment("workspace").is_some() {
        call.workspaces().get(call.id("workspace")?).await?;
    }
    let mut types = Vec::new();
    for pool in call.pools().list().await? {
        for (kind, gpu_count) in pool.gpu_types {
            // A GPU of no known type cannot be asked for by it.
            let id = if kind == "gpu" { pool.name.clone() } else { format!("{}/{kind}", pool.name) };
            types.push(GpuType { id, name: kind.clone(), gpu_type: kind, cluster: pool.name.clone(), gpu_count });
        }
    }
    if call.dialect == Dialect::V2 {
        return ok(types);
    }
    ok(types.iter().map(|kind| (&kind.id, kind)).collect::<BTreeMap<_, _>>())
}
