//! Serves the routes on the socket. tonic's server cannot bound its send buffer for a client that stops reading.

use std::time::Duration;

use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{UnixListener, UnixStream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::service::Routes;
use tower::ServiceExt;
use tracing::Instrument;

use super::peer::ClientConnection;

/// The send buffer limit of each stream. The socket's kernel buffer maintains the throughput to a slow reader.
const MAX_UNSENT_BYTES: usize = 16 << 10;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(10);

/// Returns once `closing` is cancelled and every call has ended.
pub async fn serve(listener: UnixListener, routes: Routes, closing: CancellationToken) {
    let connections = TaskTracker::new();
    while let Some(accepted) = closing.run_until_cancelled(listener.accept()).await {
        match accepted.map(|(stream, _)| (ClientConnection::identify(&stream), stream)) {
            Ok((Some(client), stream)) => {
                _ = connections.spawn(serve_connection(stream, client, routes.clone(), closing.clone()))
            }
            Ok((None, _)) => {}
            Err(error) => {
                tracing::debug!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

async fn serve_connection(stream: UnixStream, client: ClientConnection, routes: Routes, closing: CancellationToken) {
    let request_handler = hyper::service::service_fn(move |mut request: hyper::Request<Incoming>| {
        let rejection = client.find_rejection(request.uri().path());
        let routes = routes.clone();
        let span = tracing::info_span!("rpc", method = %request.uri().path());
        tracing::debug!(parent: &span, is_refused = rejection.is_some(), "call received");
        request.extensions_mut().insert(client.clone());
        async move {
            match rejection {
                Some(status) => Ok(status.into_http()),
                None => routes.oneshot(request).await,
            }
        }
        .instrument(span)
    });
    let mut server = http2::Builder::new(TokioExecutor::new());
    server.max_send_buf_size(MAX_UNSENT_BYTES).max_concurrent_streams(None).auto_date_header(false);
    let mut connection = std::pin::pin!(server.serve_connection(TokioIo::new(stream), request_handler));
    if closing.run_until_cancelled(&mut connection).await.is_none() {
        connection.as_mut().graceful_shutdown();
        if let Err(error) = connection.await {
            tracing::debug!(%error, "connection failed during shutdown");
        }
    }
}
