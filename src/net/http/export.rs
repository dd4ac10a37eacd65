//! `GET /v1/history`: an export, streamed at the pace at which its client reads.

use std::io;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::header::{
    CACHE_CONTROL, CONTENT_DISPOSITION, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{Method, Uri, Version};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use axum::{Extension, Router};

use futures_util::{StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::failure;
use crate::api::{Export, ExportFormat, ExportOptions, excerpt};
use crate::auth::Identity;
use crate::runtime::Runtime;
use crate::store::{Code, Result};

/// Each export holds a page for as long as its client takes to read it.
const MAX_EXPORTS: usize = 32;

pub(super) fn routes() -> Router<Runtime> {
    let slots = Arc::new(Semaphore::new(MAX_EXPORTS));
    Router::new().route("/v1/history", any(serve).layer(Extension(slots)))
}

async fn serve(
    State(runtime): State<Runtime>,
    Extension(slots): Extension<Arc<Semaphore>>,
    Extension(identity): Extension<Identity>,
    method: Method,
    version: Version,
    uri: Uri,
) -> Response {
    let respond = async {
        if !matches!(method, Method::GET | Method::HEAD) {
            return Err(Code::BadRequest.because("history is exported with GET"));
        }
        let options = parse_query(&uri)?;
        let format = options.format;
        let export = Export::new(options)?;
        let slot = (slots.try_acquire_owned())
            .map_err(|_| Code::Limit.because(format!("{MAX_EXPORTS} exports are under way")))?;
        let mut download = Download {
            runtime,
            identity,
            export: Some(export),
            _slot: slot,
        };
        // The status waits for the first page, so that it can still tell of a refusal.
        download.next_chunk().await?;
        let first = download.next_chunk().await?.unwrap_or_default();
        Ok((headers(format), download.into_body(first, version)).into_response())
    };
    respond.await.unwrap_or_else(failure)
}

fn parse_query(uri: &Uri) -> Result<ExportOptions> {
    let Query::<Vec<(String, String)>>(pairs) =
        Query::try_from_uri(uri).map_err(|error| Code::BadRequest.because(error.body_text()))?;
    let refuse = |why: String| Code::BadRequest.because(why);
    let (mut options, mut filter, mut format) = (ExportOptions::default(), None, None);
    // A form sends its empty inputs too.
    for (name, value) in pairs.into_iter().filter(|(_, value)| !value.is_empty()) {
        let single = match name.as_str() {
            "filter" => &mut filter,
            "from" => &mut options.from,
            "to" => &mut options.to,
            "format" => &mut format,
            "field" => {
                options.fields.push(value);
                continue;
            }
            other => {
                let takes = "an export takes filter, from, to, format, field";
                return Err(refuse(format!(
                    "unexpected field {:?}: {takes}",
                    excerpt(other)
                )));
            }
        };
        if single.replace(value).is_some() {
            return Err(refuse(format!("{name} is given twice")));
        }
    }
    options.filter =
        filter.ok_or_else(|| refuse("filter is required: in a URL, # is written %23".into()))?;
    // Taken as it stands, this would be an export that is empty for no reason that shows.
    if options.filter.split('/').any(|level| level == " ") {
        return Err(refuse(
            "filter has a level that is a space: in a URL, + is written %2B".into(),
        ));
    }
    if let Some(name) = format {
        options.format = ExportFormat::parse(&name)?;
    }
    Ok(options)
}

fn headers(format: ExportFormat) -> impl axum::response::IntoResponseParts {
    let (kind, disposition) = match format {
        ExportFormat::Csv => (
            "text/csv; charset=utf-8",
            "attachment; filename=history.csv",
        ),
        ExportFormat::Jsonl => ("application/x-ndjson", "attachment; filename=history.jsonl"),
    };
    [
        (CONTENT_TYPE, kind),
        (CONTENT_DISPOSITION, disposition),
        (CACHE_CONTROL, "no-store"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ]
}

/// An export under way. It is dropped with its response, which abandons any read.
struct Download {
    runtime: Runtime,
    identity: Identity,
    /// It is gone once the export has failed.
    export: Option<Export>,
    _slot: OwnedSemaphorePermit,
}

impl Download {
    /// The next part of the body, which may be empty, or `None` at the end.
    async fn next_chunk(&mut self) -> Result<Option<Vec<u8>>> {
        let Some((request, export)) =
            (self.export.as_mut()).and_then(|it| Some((it.next_request()?, it)))
        else {
            return Ok(None);
        };
        let (reply, _) = self
            .runtime
            .request(&self.identity, Export::OP, &request)
            .await;
        match reply.error() {
            Some(error) => Err(error.clone()),
            None => export.take_reply(&reply.encode(None)).map(Some),
        }
    }

    /// A failure is told in a last line. Then the response is cut off, which clients report too.
    /// In HTTP/1.0 a cut looks like the end, and could only lose that line.
    fn into_body(self, first: Vec<u8>, version: Version) -> Body {
        let rest = stream::try_unfold(self, move |mut download| async move {
            if download.export.is_none() && version != Version::HTTP_10 {
                // This lets the connection write the line first.
                tokio::task::yield_now().await;
                return Err(io::Error::other("the export has failed"));
            }
            let chunk = download.next_chunk().await.unwrap_or_else(|error| {
                let export = download.export.take();
                Some(export.map(|it| it.last_line(error)).unwrap_or_default())
            });
            Ok(chunk.map(|chunk| (chunk, download)))
        });
        Body::from_stream(stream::iter([Ok(first)]).chain(rest))
    }
}
