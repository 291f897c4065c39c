//! Starting one of NVIDIA's scripts without its entrypoint, for the entrypoints that cannot be kept on a job's GPU.

use std::path::Path;

/// As the entrypoint would, it says that the script has passed if that exits with 0.
const ANNOUNCE: &str = r#""$@" && echo "Execution status: PASS""#;

/// Runs a module that sets `CUDA_VISIBLE_DEVICES` to 0 as it is imported, and leaves out that one assignment.
const KEEP_DEVICES: &str = "import os, runpy, sys; kind = type(os.environ); put = kind.__setitem__; \
     kind.__setitem__ = lambda env, name, value: name == 'CUDA_VISIBLE_DEVICES' or put(env, name, value); \
     runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)";

/// What starts the script.
#[derive(Clone, Copy)]
pub(super) enum Starter {
    Python,
    /// Python, for a script that would itself take GPU 0.
    KeepingDevices,
    /// With this many ranks.
    Torchrun(u32),
}

/// `arguments` are those that the entrypoint would have got after its sub-command.
pub(super) fn command(starter: Starter, module: &str, mut arguments: &[String]) -> Vec<String> {
    let ranks;
    let starter: &[&str] = match starter {
        Starter::Python => &["python", "-m"],
        Starter::KeepingDevices => &["python", "-c", KEEP_DEVICES],
        Starter::Torchrun(count) => {
            ranks = format!("--nproc_per_node={count}");
            &["torchrun", &ranks, "-m"]
        }
    };
    let words = ["sh", "-c", ANNOUNCE, "sh"].iter().chain(starter).chain([&module]);
    let mut command: Vec<_> = words.map(|word| (*word).to_owned()).collect();
    // The entrypoint hands a YAML spec to Hydra in two parts.
    if let [flag, file, rest @ ..] = arguments
        && flag == "-e"
        && let Some((dir, name)) = Path::new(file).parent().zip(Path::new(file).file_name())
    {
        command.extend([format!("--config-path={}", dir.display()), format!("--config-name={}", name.display())]);
        arguments = rest;
    }
    command.extend_from_slice(arguments);
    command
}
