//! `taod catalog`: which image runs which network. Needs no server.

use std::{
    collections::BTreeMap,
    fmt::Write as _,
    io::{self, Write as _},
    path::PathBuf,
};

use anyhow::{Error, anyhow};
use serde_json::{Value, json};

use crate::{
    catalog::{Action, Catalog, Network, Release},
    config::Config,
};

#[derive(clap::Args)]
pub struct Args {
    /// Show this network or dataset type in full
    network: Option<String>,
    /// A TAO release, such as 5.2. By default all, or the newest that has the network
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
    let no_images = Release::default();
    let mut releases = catalog.images().releases();
    let with_networks = catalog.releases();
    let site_only: Vec<_> =
        with_networks.iter().filter(|name| releases.iter().all(|(known, _)| known != name)).collect();
    releases.extend(site_only.into_iter().map(|name| (name.as_str(), &no_images)));
    for &(name, images) in releases.iter().filter(|(name, _)| is_asked_for(name, args)) {
        let is_served = with_networks.iter().any(|release| release == name);
        let networks = if is_served { catalog.networks(name).map_err(Error::msg)? } else { Vec::new() };
        writeln!(text, "TAO {name}{}", if is_served { "" } else { " (images only; run them as command jobs)" })?;
        let mut tasks = images.tasks.clone();
        let is_listed = |network: &Network| images.tasks.values().flatten().any(|task| *task == network.name);
        for network in networks.iter().filter(|network| !is_listed(network)) {
            tasks.entry(image_of(network).unwrap_or("no image").to_owned()).or_default().push(network.name.clone());
        }
        write_images(&mut text, &tasks, "")?;
        write_images(&mut text, &images.deploy, " (TensorRT engines)")?;
        let networks: Vec<_> = networks.iter().map(|network| summary(network, false)).collect();
        entries.push(
            json!({ "release": name, "images": images.tasks, "deploy_images": images.deploy, "networks": networks }),
        );
    }
    if entries.is_empty() {
        let known = releases.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
        return Err(anyhow!(
            "unknown TAO release `{}`; use one of {known}",
            args.release.as_deref().unwrap_or_default()
        ));
    }
    Ok(if args.json { format!("{:#}\n", json!({ "releases": entries })) } else { text })
}

fn write_images(text: &mut String, images: &BTreeMap<String, Vec<String>>, note: &str) -> std::fmt::Result {
    for (image, programs) in images {
        writeln!(text, "  {image}{note}")?;
        programs.chunks(5).try_for_each(|row| writeln!(text, "      {}", row.join("  ")))?;
    }
    Ok(())
}

fn network(catalog: &Catalog, name: &str, args: &Args) -> anyhow::Result<String> {
    let newest = || catalog.newest_release_with(name).or_else(|| catalog.releases().pop());
    let release = args.release.clone().or_else(newest).unwrap_or_default();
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
    network.actions().next()?.image.as_deref()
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
        "image": image_of(network),
        "dataset_type": network.dataset_type,
        "formats": network.formats,
        "metric": network.metric,
        "actions": network.actions().map(describe).collect::<Vec<_>>(),
    })
}
