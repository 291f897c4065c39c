//! The causes of failure that the service itself gives or acts on. The rules in `diagnosis` know many more.

pub const DATASET_NOT_FOUND: &str = "dataset-not-found";
pub const DATASET_PULL: &str = "dataset-pull";
pub const DISK_FULL: &str = "disk-full";
pub const EVICTED: &str = "evicted";
pub const GPU_HARDWARE_FAULT: &str = "gpu-hardware-fault";
pub const GPU_NOT_AVAILABLE: &str = "gpu-not-available";
pub const HOST_OOM: &str = "host-oom";
pub const IMAGE_CONVERSION_OOM: &str = "image-conversion-oom";
pub const IMAGE_PULL: &str = "image-pull";
pub const LAUNCH_REJECTED: &str = "launch-rejected";
pub const LOG_LIMIT: &str = "log-limit";
pub const LOST: &str = "lost";
pub const METRIC_MISSING: &str = "metric-missing";
pub const METRIC_NOT_FINITE: &str = "metric-not-finite";
pub const MOUNT_DENIED: &str = "mount-denied";
pub const NOT_ALLOWED: &str = "not-allowed";
pub const PARENT_FAILED: &str = "parent-failed";
pub const PROGRAM_NOT_FOUND: &str = "program-not-found";
pub const RESULTS_DELETED: &str = "results-deleted";
pub const RESULTS_UPLOAD: &str = "results-upload";
pub const SILENCE_LIMIT: &str = "silence-limit";
pub const SLURM_CANCELED: &str = "slurm-canceled";
pub const SLURM_REJECTED: &str = "slurm-rejected";
pub const STAGING_FAILED: &str = "staging-failed";
pub const TIME_LIMIT: &str = "time-limit";
pub const WEIGHTS_FETCH: &str = "weights-fetch";
