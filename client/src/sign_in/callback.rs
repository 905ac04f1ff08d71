//! Answers the browser's redirect on the loopback interface.

use std::convert::Infallible;

use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use super::Submitter;

/// Serves one request. It returns only after the page is sent, so that the process can then exit.
pub async fn serve_connection(stream: TcpStream, submitter: Submitter) {
    let Ok(address) = stream.local_addr() else { return };
    let service = service_fn(|request: Request<_>| {
        let submitter = submitter.clone();
        async move {
            if request.method() != Method::GET || !request.uri().path().starts_with("/auth/callback") {
                return Ok::<_, Infallible>(build_page(StatusCode::NOT_FOUND, "Not found.".into()));
            }
            Ok(match submitter.submit_input(format!("http://{address}{}", request.uri())).await {
                Ok(_) => build_page(StatusCode::OK, "agentd is signed in. You can close this tab.".into()),
                Err(status) => build_page(StatusCode::BAD_REQUEST, format!("Sign-in failed: {}", status.message())),
            })
        }
    });
    // A connection error affects only the browser's page; `submitter` has recorded any outcome.
    // `half_close` lets the code exchange finish even if the browser disconnects meanwhile.
    let _ =
        http1::Builder::new().keep_alive(false).half_close(true).serve_connection(TokioIo::new(stream), service).await;
}

/// Plain text, because an error may quote the request's parameters.
fn build_page(status: StatusCode, text: String) -> Response<String> {
    let mut response = Response::new(text);
    *response.status_mut() = status;
    let headers =
        [(CONTENT_TYPE, "text/plain; charset=utf-8"), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
