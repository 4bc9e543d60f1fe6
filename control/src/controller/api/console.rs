//! The console's static files.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// These files hold no data, so they need no token.
const PAGE_FILES: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("../../../page/index.html")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("../../../page/page.js")),
    ("/page.css", "text/css; charset=utf-8", include_str!("../../../page/page.css")),
];
const PAGE_POLICY: &str =
    "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'";

pub fn routes() -> Router {
    PAGE_FILES.into_iter().fold(Router::new(), |routes, (path, kind, text)| {
        let headers =
            [(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, PAGE_POLICY)];
        routes.route(path, get((headers, text)))
    })
}
