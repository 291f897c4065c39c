//! Which variables a program gets. The server's own are passed on by name, never wholesale: they may hold its
//! database password or a storage key.

use std::path::Path;

use crate::{
    domain::{launch::Launch, program::GpuView},
    sys::tools::Variables,
};

/// Marks every process of an attempt, so that they can be found when their supervisor has been killed.
pub const ATTEMPT_MARK: &str = "TAOD_ATTEMPT_ID";

// In these lists a final `*` matches any ending.
const SESSION: &str = "PATH HOME USER LOGNAME SHELL LANG LANGUAGE LC_* TZ TMPDIR LD_LIBRARY_PATH";
/// What a TAO image or an activated Python environment sets up for the programs in it.
const TOOLCHAIN: &str = "PYTHON* VIRTUAL_ENV CONDA_PREFIX PYENV_* CUDA_* CUDNN_* CUBLAS_* NCCL_* GLOO_* TORCH_* \
    PYTORCH_* TF_* OMP_* MKL_* OMPI_MCA_* OMPI_ALLOW_* OPAL_PREFIX UCX_* LIBRARY_PATH CPATH PROTOCOL_BUFFERS_*";
const NETWORK: &str = "HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy \
    SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE";
const DOWNLOADS: &str = "PIP_* UV_* HF_* HUGGINGFACE_* XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME";
const CONTAINER_TOOLS: &str = "DOCKER_* CONTAINER_* CONTAINERS_* REGISTRY_AUTH_FILE APPTAINER* SINGULARITY* XDG_* \
    DBUS_SESSION_BUS_ADDRESS SSH_AUTH_SOCK";

/// The server's variables, less any that are not UTF-8.
pub fn of_server() -> Variables {
    std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok())).collect()
}

/// What a plain process inherits from `server`. `extra` is the pool's `pass_env`.
pub fn for_process(server: &Variables, downloads: bool, extra: &[String]) -> Variables {
    let lists: &[&str] = if downloads { &[SESSION, TOOLCHAIN, NETWORK, DOWNLOADS] } else { &[SESSION, TOOLCHAIN] };
    select(server, lists, extra)
}

/// What `docker` or `apptainer` itself runs with.
pub fn for_container_tool(server: &Variables) -> Variables {
    select(server, &[SESSION, NETWORK, CONTAINER_TOOLS], &[])
}

/// The variables that the pool's `pass_env` names.
pub fn passed_on(server: &Variables, names: &[String]) -> Variables {
    select(server, &[], names)
}

fn select(server: &Variables, lists: &[&str], extra: &[String]) -> Variables {
    let patterns: Vec<&str> =
        lists.iter().flat_map(|list| list.split_whitespace()).chain(extra.iter().map(String::as_str)).collect();
    let matches =
        |name: &str, pattern: &str| pattern.strip_suffix('*').map_or(name == pattern, |s| name.starts_with(s));
    server
        .iter()
        .filter(|(name, _)| !name.starts_with("TAOD_") && patterns.iter().any(|pattern| matches(name, pattern)))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

/// Python would hold its output back until 8 kB had gathered, and lose it to a signal.
pub fn for_every_job() -> Variables {
    [("PYTHONUNBUFFERED".to_owned(), "1".to_owned())].into()
}

/// PyTorch fails for a user id that has no name in the image unless `USER` is set, and packages under a home
/// folder must not shadow the image's.
pub fn for_container(home: &Path) -> Variables {
    let home = home.to_string_lossy();
    [("HOME", &*home), ("USER", "taod"), ("LOGNAME", "taod"), ("PYTHONNOUSERSITE", "1")]
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .into()
}

/// What only the executor knows, for a job on one node.
pub(super) fn for_placement(launch: &Launch, view: GpuView, port: u16) -> Variables {
    let devices: Vec<String> = match view {
        GpuView::Isolated => (0..launch.devices.len()).map(|number| number.to_string()).collect(),
        GpuView::Assigned | GpuView::Inherited => launch.devices.iter().map(|device| device.id.clone()).collect(),
    };
    [
        (ATTEMPT_MARK, launch.attempt.id.to_string()),
        ("TAOD_NODE_RANK", "0".to_owned()),
        ("MASTER_ADDR", "127.0.0.1".to_owned()),
        ("MASTER_PORT", port.to_string()),
        ("CUDA_VISIBLE_DEVICES", devices.join(",")),
        // CUDA's own order is fastest first, in which an index may name another GPU than it does in nvidia-smi.
        ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned()),
    ]
    .map(|(name, value)| (name.to_owned(), value))
    .into()
}
