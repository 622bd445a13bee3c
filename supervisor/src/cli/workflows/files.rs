//! The `workflow` commands that read and write files.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Seek, Write};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytesize::ByteSize;
use serde_json::json;
use shiftboss_shared::model::{Invalid, Name};
use shiftboss_shared::operations::{Import, MAX_EXPORT_BYTES};
use shiftboss_shared::store::{Artifact, ArtifactContent, RunReceipt};
use shiftboss_shared::workflow::{Plan, RunRef};

use crate::api::workflows::{self as api, Document};
use crate::cli::context::Context;
use crate::cli::failure::{Failure, Result};
use crate::cli::output::{DetailView, format_cells, print_text};
use crate::cli::paging::ItemWriter;
use crate::cli::{input, render};
use crate::config::text::decode_utf8;
use crate::log::escape_controls;

/// If the artifacts of a run exceed this size, they are read and printed one at a time.
const MAX_TABLE_BYTES: i64 = 1 << 20;

pub(super) async fn list_artifacts(context: &Context, request: api::Artifacts) -> Result<()> {
    let api::Artifacts { id, with_content } = request;
    let mut artifacts = context.call_api(api::Artifacts { id, with_content: false }).await?;
    let format_row = |artifact: &Artifact| {
        let (kind, size) = (<&str>::from(artifact.kind), ByteSize(artifact.bytes as u64));
        let content = artifact.content.as_ref().map_or("", |content| content.get());
        format_cells![artifact.key, kind, size, artifact.stored_at.to_local_string(), content]
    };
    if with_content
        && artifacts.iter().map(|artifact| artifact.bytes).sum::<i64>() > MAX_TABLE_BYTES
    {
        let (mut writer, count) = (ItemWriter::default(), artifacts.len());
        for (index, Artifact { key, .. }) in artifacts.into_iter().enumerate() {
            let page = [context.call_api(api::GetArtifact { id, key }).await?];
            let format_line =
                |page: &[Artifact]| escape_controls(&format_row(&page[0]).join("  ")).into();
            writer.write_page(
                context.output,
                &page,
                (index == 0, index + 1 == count),
                format_line,
            )?;
        }
        return Ok(());
    } else if with_content {
        artifacts = context.call_api(request).await?;
    }
    let headings = ["KEY", "KIND", ">SIZE", "STORED", if with_content { "CONTENT" } else { "" }];
    let empty_message = format!("Run {id} has no artifacts");
    context.output.print_table(&artifacts, &empty_message, headings, format_row)
}

pub(super) async fn get_or_put_artifact(
    context: &Context,
    id: RunRef,
    key: Name,
    put: Option<PathBuf>,
) -> Result<()> {
    let output = context.output;
    if let Some(path) = put {
        let base64 = BASE64_STANDARD.encode(input::read_file(&path, ArtifactContent::MAX_BYTES)?);
        let stored = context.call_api(api::PutArtifact { id, key, base64 }).await?;
        let size = ByteSize(stored.bytes as u64);
        return output.print_reply(&stored, |stored| format!("Stored {}, {size}", stored.key));
    }
    let artifact = context.call_api(api::GetArtifact { id, key }).await?;
    if !output.is_human_readable() {
        return output.print_reply(&artifact, |_| String::new());
    }
    let bytes = artifact.into_content().map(|content| content.to_bytes()).unwrap_or_default();
    if io::stdout().is_terminal() {
        let text = String::from_utf8_lossy(&bytes);
        return print_text(&Vec::from_iter(text.lines().map(escape_controls)).join("\n"));
    }
    Ok(io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())?)
}

pub(super) async fn export_run(context: &Context, id: RunRef, path: Option<PathBuf>) -> Result<()> {
    // A temporary file keeps a failed export from leaving partial output.
    let mut file = tempfile::tempfile()
        .map_err(|error| Failure::Failed(format!("cannot create a file in TMPDIR: {error}")))?;
    context.copy_reply(api::Export { id }, &mut file).await?;
    file.write_all(b"\n").and_then(|()| file.rewind())?;
    let Some(path) = path.filter(|path| path != "-") else {
        // Escaping changes the export's checksum, so it is applied only for a terminal.
        if io::stdout().is_terminal() {
            let export: Document =
                serde_json::from_reader(BufReader::new(file)).map_err(io::Error::from)?;
            return print_text(&render::to_json(&export)?);
        }
        return Ok(io::copy(&mut file, &mut io::stdout()).and_then(|_| io::stdout().flush())?);
    };
    let path_text = path.display().to_string();
    File::create(&path)
        .and_then(|mut destination| io::copy(&mut file, &mut destination))
        .map_err(|error| Failure::Failed(format!("cannot write {path_text}: {error}")))?;
    let message = format!("Wrote {}", escape_controls(&path_text));
    context.output.print_reply(&json!({ "file": path_text }), |_| message)
}

pub(super) async fn replay_export(context: &Context, path: &Path) -> Result<RunReceipt> {
    let bytes = input::read_file(path, MAX_EXPORT_BYTES)?;
    // Validates first, so that an invalid export does not create a store.
    let export = decode_utf8(&bytes).and_then(|text| {
        text.parse::<Import>()?;
        serde_json::from_str(text).map_err(|error| Invalid(error.to_string()))
    });
    let export = export.map_err(|error| Invalid(format!("{}: {error}", path.display())))?;
    context.call_api(api::Replay { export }).await
}

pub(super) fn check_definitions(context: &Context, file: Option<PathBuf>) -> Result<()> {
    let plans = match file {
        Some(path) => vec![context.config.workflows.load_workflow_file(&path)?],
        None => context.config.workflows.load_workflows()?,
    };
    let describe_plan = |plan: &Plan| json!({ "name": plan.get_name(), "version": plan.get_version(), "hash": plan.hash(), "steps": plan.list_step_views() });
    context.output.print_reply(&Vec::from_iter(plans.iter().map(describe_plan)), |_| {
        let mut view = DetailView::default();
        for plan in &plans {
            let (name, version, hash) = (plan.get_name(), plan.get_version(), plan.hash());
            view.add_heading(format_args!("{name}, version {version}, hash {hash:.12}"));
            for (index, step) in plan.list_step_views().iter().enumerate() {
                let name =
                    if step.name == step.does { String::new() } else { format!("{}: ", step.name) };
                view.add_field(&format!("step {index}"), format_args!("{name}{}", step.does));
            }
        }
        if plans.is_empty() { "There are no definitions in workflows/".into() } else { view.0 }
    })
}
