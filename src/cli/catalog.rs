//! `taod catalog`: the networks by task, and which image runs each. Needs no server.

use std::{
    collections::BTreeMap,
    fmt::Write as _,
    io::{self, Write as _},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Error, anyhow};
use serde_json::{Value, json};

use crate::{
    catalog::{Action, Catalog, Network, Release},
    config::Config,
};

const ENGINES: &str = " (TensorRT engines)";

#[derive(clap::Args)]
pub struct Args {
    /// Show this network or dataset type in full
    network: Option<String>,
    /// A TAO release, such as 5.2. By default all, or the one that a new model of the network gets
    #[arg(long)]
    release: Option<String>,
    /// Print JSON; for one network it includes each action's schema
    #[arg(long)]
    json: bool,
    /// The server's configuration, for a site's own networks and registry
    #[arg(long, env = "TAOD_CONFIG")]
    config: Option<PathBuf>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let config = Config::load(args.config.as_deref())?;
    let catalog = Catalog::load(config.catalog_dir.as_deref(), config.registry.as_deref())?;
    let text = match &args.network {
        Some(name) => network(&catalog, name, args)?,
        None => releases(&catalog, args)?,
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn is_asked_for(release: &str, args: &Args) -> bool {
    args.release.as_deref().is_none_or(|asked| asked.trim_end_matches(".0") == release.trim_end_matches(".0"))
}

fn releases(catalog: &Catalog, args: &Args) -> anyhow::Result<String> {
    let (mut text, mut entries) = (String::new(), Vec::new());
    if let (None, Some(newest)) = (&args.release, catalog.releases().pop()) {
        write_tasks(&mut text, catalog, &newest)?;
    }
    let no_images = Release::default();
    let mut releases = catalog.images().releases();
    let with_networks = catalog.releases();
    let site_only: Vec<_> =
        with_networks.iter().filter(|name| releases.iter().all(|(known, _)| known != name)).collect();
    releases.extend(site_only.into_iter().map(|name| (name.as_str(), &no_images)));
    let mut sections = Vec::new();
    for &(name, images) in releases.iter().filter(|(name, _)| is_asked_for(name, args)) {
        let is_served = with_networks.iter().any(|release| release == name);
        let networks = if is_served { catalog.networks(name).map_err(Error::msg)? } else { Vec::new() };
        let mut section =
            format!("TAO {name}{}\n", if is_served { "" } else { " (images only; run them as command jobs)" });
        if is_served {
            write_networks(&mut section, &networks)?;
        } else {
            write_images(&mut section, &images.tasks, "")?;
            write_images(&mut section, &images.deploy, ENGINES)?;
        }
        sections.push(section);
        let networks: Vec<_> = networks.iter().map(|network| summary(network, false)).collect();
        entries.push(
            json!({ "release": name, "images": images.tasks, "deploy_images": images.deploy, "networks": networks }),
        );
    }
    text.extend(sections.into_iter().rev());
    if entries.is_empty() {
        let known = releases.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
        return Err(anyhow!(
            "unknown TAO release `{}`; use one of {known}",
            args.release.as_deref().unwrap_or_default()
        ));
    }
    Ok(if args.json { format!("{:#}\n", json!({ "releases": entries })) } else { text })
}

fn write_tasks(text: &mut String, catalog: &Catalog, release: &str) -> anyhow::Result<()> {
    let mut tasks = BTreeMap::<_, Vec<_>>::new();
    for network in catalog.networks(release).map_err(Error::msg)?.iter().filter(|network| network.can_run()) {
        tasks.entry(network.task.clone()).or_default().push(network.name.clone());
    }
    writeln!(text, "Networks by task, in TAO {release}")?;
    let width = tasks.keys().map(String::len).max().unwrap_or(0);
    for (task, networks) in tasks {
        writeln!(text, "  {task:<width$}  {}", networks.join("  "))?;
    }
    writeln!(
        text,
        "\n`taod catalog NETWORK` shows one network's actions, in the release that a new model of it gets.\n"
    )?;
    Ok(())
}

/// Only what a model can be created with: a release's images may hold other programs too.
fn write_networks(text: &mut String, networks: &[Arc<Network>]) -> std::fmt::Result {
    let (mut trainers, mut engines) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    for network in networks {
        let image = if network.can_run() { image_of(network).unwrap_or("no image") } else { "unsupported" };
        trainers.entry(image.to_owned()).or_default().push(network.name.clone());
        if let Some(image) = network.action("gen_trt_engine").ok().and_then(|action| action.image.clone()) {
            engines.entry(image).or_default().push(network.name.clone());
        }
    }
    write_images(text, &trainers, "")?;
    write_images(text, &engines, ENGINES)
}

fn write_images(text: &mut String, images: &BTreeMap<String, Vec<String>>, note: &str) -> std::fmt::Result {
    for (image, programs) in images {
        writeln!(text, "  {image}{note}")?;
        programs.chunks(5).try_for_each(|row| writeln!(text, "      {}", row.join("  ")))?;
    }
    Ok(())
}

fn network(catalog: &Catalog, name: &str, args: &Args) -> anyhow::Result<String> {
    let usual = || catalog.default_release_with(name).or_else(|| catalog.releases_by_preference().into_iter().next());
    let in_full =
        |asked: &String| catalog.releases().into_iter().find(|it| is_asked_for(it, args)).unwrap_or(asked.clone());
    let release = args.release.as_ref().map(in_full).or_else(usual).unwrap_or_default();
    let network =
        match catalog.network(&release, name).or_else(|error| catalog.dataset_type(&release, name).or(Err(error))) {
            Ok(network) if is_asked_for(&network.release, args) => network,
            other => {
                let error = other.err().unwrap_or_else(|| format!("TAO release {release} has no network `{name}`"));
                return image_only(catalog, name, args).ok_or_else(|| Error::msg(error));
            }
        };
    if args.json {
        return Ok(format!("{:#}\n", summary(&network, true)));
    }
    let mut text = format!("{} (TAO {})\n  dataset type: {}\n", network.name, network.release, network.dataset_type);
    if !network.formats.is_empty() {
        writeln!(text, "  formats: {}", network.formats.join(", "))?;
    }
    if let Some(metric) = &network.metric {
        writeln!(text, "  main metric: {}", metric.name)?;
    }
    let width = network.actions().map(|action| action.name.len()).max().unwrap_or(0);
    for action in network.actions() {
        let about = match action.unsupported() {
            Some(reason) => format!("unsupported: {reason}"),
            None => format!("{:<13}  {}", reach(action), action.image.as_deref().unwrap_or("no image")),
        };
        writeln!(text, "  {:<width$}  {about}", action.name)?;
    }
    Ok(text)
}

/// For a program that a release's images hold but that has no network there.
fn image_only(catalog: &Catalog, name: &str, args: &Args) -> Option<String> {
    let releases = catalog.images().releases();
    let (release, image) =
        releases.iter().rev().filter(|(release, _)| is_asked_for(release, args)).find_map(|(release, images)| {
            Some((release, images.tasks.iter().find(|(_, tasks)| tasks.iter().any(|task| task == name))?.0))
        })?;
    Some(if args.json {
        format!("{:#}\n", json!({ "name": name, "release": release, "image": image, "actions": [] }))
    } else {
        format!("{name} (TAO {release}; run it as a command job)\n  {image}\n")
    })
}

fn reach(action: &Action) -> &'static str {
    match (action.takes_several_nodes(), action.takes_several_gpus()) {
        (true, _) => "several nodes",
        (false, true) => "several GPUs",
        (false, false) => "one GPU",
    }
}

fn image_of(network: &Network) -> Option<&str> {
    network.action("train").ok().or(network.actions().next())?.image.as_deref()
}

fn summary(network: &Network, with_schemas: bool) -> Value {
    let describe = |action: &Action| {
        let mut entry = json!({
            "name": action.name,
            "image": action.image,
            "multi_gpu": action.takes_several_gpus(),
            "multi_node": action.takes_several_nodes(),
            "needs_spec_text": action.takes_only_text(),
            "unsupported": action.unsupported(),
        });
        if with_schemas {
            entry["schema"] = action.schema(&Default::default());
        }
        entry
    };
    json!({
        "name": network.name,
        "release": network.release,
        "task": network.task,
        "image": image_of(network),
        "dataset_type": network.dataset_type,
        "formats": network.formats,
        "metric": network.metric,
        "actions": network.actions().map(describe).collect::<Vec<_>>(),
    })
}
