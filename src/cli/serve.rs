//! `taod serve`.

use std::{io::IsTerminal, path::PathBuf};

use tracing_subscriber::EnvFilter;

use crate::{
    config::Config,
    server::{self, installation::Locations},
};

#[derive(clap::Args)]
pub struct Args {
    /// Address and port to listen on
    #[arg(long, env = "TAOD_LISTEN", default_value = "127.0.0.1:8470", value_name = "ADDR")]
    listen: String,
    #[command(flatten)]
    site: SiteArgs,
    /// Write the server's own log as JSON lines
    #[arg(long, env = "TAOD_LOG_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    log_json: bool,
}

/// Where an installation is, for every command that opens one directly.
#[derive(clap::Args)]
pub struct SiteArgs {
    /// Folder for datasets, results and logs
    #[arg(long, env = "TAOD_DATA_DIR", default_value = "./taod-data", value_name = "DIR")]
    pub data_dir: PathBuf,
    /// Folder for the SQLite file and the server's secrets [default: the data folder]
    #[arg(long, env = "TAOD_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// postgres://… [default: SQLite in the state folder]
    #[arg(long, env = "TAOD_DATABASE", hide_env_values = true, value_name = "URL")]
    pub database: Option<String>,
    /// Configuration file (TOML)
    #[arg(long, env = "TAOD_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
}

impl SiteArgs {
    pub fn config(&self) -> anyhow::Result<Config> {
        let mut config = Config::load(self.config.as_deref())?;
        config.python = variable("TAOD_PYTHON").or(config.python);
        config.secret_key = variable("TAOD_SECRET_KEY").map(Into::into);
        Ok(config)
    }

    pub fn locations(self) -> Locations {
        Locations { data_dir: self.data_dir, state_dir: self.state_dir, database: self.database.map(Into::into) }
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let filter = EnvFilter::try_from_env("TAOD_LOG").unwrap_or_else(|_| EnvFilter::new("warn,taod=info,sqlx=error"));
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    if args.log_json {
        log.json().init();
    } else {
        log.with_ansi(std::io::stderr().is_terminal()).init();
    }
    let config = args.site.config()?;
    server::serve(&args.listen, args.site.locations(), config, variable("TAOD_ADMIN_KEY").map(Into::into)).await
}
