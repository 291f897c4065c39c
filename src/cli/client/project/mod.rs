//! `--file` and `--requirements`, for every command that gives a job its files.

mod choose;
mod requirements;

use std::{
    fs::File,
    io::{self, BufWriter, Read, Write},
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use anyhow::{Context, Result};
use futures_util::stream;
use indicatif::DecimalBytes;
use reqwest::{Body, Method};
use ring::digest;
use serde_json::{Value, json};
use tokio::{sync::mpsc, task::spawn_blocking};

use self::choose::{Chosen, Member};
use super::{
    http::{Client, Interrupted, Missing, read},
    output::{progress_bar, remark, short_id},
    upload::Pieces,
};
use crate::domain::project::Project;

const BUFFER_BYTES: usize = 256 << 10;

#[derive(clap::Args)]
#[group(id = "project")]
pub struct Args {
    /// A file or folder for the command's working folder, less what .gitignore and .taodignore name
    #[arg(long, value_name = "PATH", help_heading = "For a command")]
    file: Vec<PathBuf>,
    /// A pip requirements file; the command runs in a cached environment that has them
    #[arg(long, value_name = "FILE", help_heading = "For a command")]
    requirements: Option<PathBuf>,
}

impl Args {
    /// Sends the files unless the server has them, and sets the fields of what was given.
    pub async fn add_to(&self, client: &Client, request: &mut Value) -> Result<()> {
        if let Some(path) = &self.requirements {
            request["requirements"] = requirements::read(path)?.into();
        }
        if !self.file.is_empty() {
            let id = send(client, Arc::new(choose::members(&self.file)?)).await?;
            let (commit, changed) = git_state(&self.file).unzip();
            request["project"] = json!(Project { id, commit, changed });
            // On a resume or a rerun, the job keeps its other files.
            let names: Vec<_> = self.file.iter().map(|path| choose::name_for(path)).collect();
            if !names.contains(&PathBuf::new()) {
                request["project"]["paths"] = json!(names);
            }
        }
        Ok(())
    }
}

pub fn describe(Project { id, commit, changed }: &Project) -> String {
    let changes = if *changed == Some(true) { " with changes" } else { "" };
    commit.as_ref().map_or_else(|| short_id(id), |commit| format!("{}, from commit {commit}{changes}", short_id(id)))
}

/// Gives the project's id.
async fn send(client: &Client, members: Arc<Chosen>) -> Result<String> {
    let mut measure = BufWriter::with_capacity(BUFFER_BYTES, Measure(digest::Context::new(&digest::SHA256), 0));
    write_tar(&members, &mut measure)?;
    let Measure(hash, size) = measure.into_inner().map_err(io::IntoInnerError::into_error)?;
    let stored = match client.get(&format!("projects/{}", hex::encode(hash.finish())), &[]).await {
        Err(error) if error.is::<Missing>() => {
            let stored = client.persist(async || upload(client, &members, size).await).await?;
            remark(&format!("sent {} file(s), {}", stored["files"], DecimalBytes(read(&stored["bytes"])?)));
            stored
        }
        stored => stored?,
    };
    // The server's word, since a file may have changed after it was measured.
    read(&stored["id"])
}

async fn upload(client: &Client, members: &Arc<Chosen>, size: u64) -> Result<Value> {
    let ((sender, mut pieces), members) = (mpsc::channel::<Vec<u8>>(1), members.clone());
    let writer = spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(BUFFER_BYTES, Pieces(sender.clone()));
        let written = write_tar(&members, &mut out).and_then(|()| Ok(out.flush()?));
        // If the request ended first, its own reply says why.
        if sender.is_closed() { Ok(()) } else { written }
    });
    let bar = progress_bar("Sending the files", size);
    let body = stream::poll_fn(move |context| {
        let piece = pieces.poll_recv(context);
        piece.map(|piece| piece.inspect(|piece| bar.inc(piece.len() as u64)).map(Ok::<_, Interrupted>))
    });
    let reply = client.call(client.request(Method::POST, "projects").body(Body::wrap_stream(body))).await;
    writer.await?.and(reply)
}

/// The same bytes for the same files, whoever owns them and whenever they were written.
fn write_tar(members: &Chosen, out: &mut dyn Write) -> Result<()> {
    let mut tar = tar::Builder::new(out);
    for (name, member) in members {
        let mut header = tar::Header::new_gnu();
        header.set_size(0);
        header.set_mode(0o755);
        let added = match member {
            Member::Folder => {
                header.set_entry_type(tar::EntryType::Directory);
                tar.append_data(&mut header, name, io::empty())
            }
            Member::Link(target) => {
                header.set_entry_type(tar::EntryType::Symlink);
                tar.append_link(&mut header, name, target)
            }
            Member::File { path, size, mode } => File::open(path).and_then(|file| {
                header.set_size(*size);
                header.set_mode(*mode);
                let mut content = io::BufReader::with_capacity(BUFFER_BYTES.min(*size as usize), file).take(*size);
                tar.append_data(&mut header, name, &mut content)?;
                if content.limit() == 0 { Ok(()) } else { Err(io::Error::other("it has shrunk")) }
            }),
        };
        added.with_context(|| format!("cannot read {}", name.display()))?;
    }
    Ok(tar.finish()?)
}

/// The commit of the repository that holds the first path, and whether the paths differ from it.
fn git_state(paths: &[PathBuf]) -> Option<(String, bool)> {
    let paths: Vec<PathBuf> = paths.iter().filter_map(|path| path.canonicalize().ok()).collect();
    let folder = paths.first()?.ancestors().find(|path| path.is_dir())?;
    let git = |words: &[&str], paths: &[&PathBuf]| {
        let mut command = Command::new("git");
        command.args(["--no-optional-locks", "--literal-pathspecs"]).args(words).args(paths).current_dir(folder);
        let output = command.output().ok().filter(|output| output.status.success())?;
        Some(String::from_utf8_lossy(&output.stdout).into_owned())
    };
    let head = git(&["rev-parse", "--show-toplevel", "HEAD"], &[])?;
    let (root, commit) = head.trim_end().rsplit_once('\n')?;
    let inside: Vec<_> = paths.iter().filter(|path| path.starts_with(Path::new(root))).collect();
    let status = git(&["status", "--porcelain", "--untracked-files=normal", "--"], &inside)?;
    Some((commit.to_owned(), !status.is_empty() || inside.len() < paths.len()))
}

/// A checksum and a length.
struct Measure(digest::Context, u64);

impl Write for Measure {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        self.1 += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
