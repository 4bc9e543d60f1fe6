//! The console's files, which are compiled into the controller. They hold no data, so they need no
//! token.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// Pairs the path at which each file of a folder is served with the file's text.
macro_rules! files {
    ($prefix:literal, $folder:expr, [$($name:literal),* $(,)?]) => {
        &[$((concat!($prefix, $name), include_str!(concat!($folder, "/", $name)))),*]
    };
}

const PAGE: (&str, &str) = ("/", include_str!("../../../console/index.html"));

const OWN_FILES: &[(&str, &str)] = files!(
    "/console/",
    "../../../console",
    [
        "address.js",
        "api.js",
        "chart.js",
        "console.css",
        "dialog.js",
        "dom.js",
        "format.js",
        "health.js",
        "icon.svg",
        "live.js",
        "main.js",
        "secret.js",
        "session.js",
        "toast.js",
        "widgets.js",
        "dialogs/branch-settings.js",
        "dialogs/branches.js",
        "dialogs/endpoints.js",
        "dialogs/tenants.js",
        "dialogs/tokens.js",
        "views/branch.js",
        "views/connect.js",
        "views/endpoints.js",
        "views/events.js",
        "views/fleet.js",
        "views/frame.js",
        "views/load.js",
        "views/logs.js",
        "views/problems.js",
        "views/reference.js",
        "views/settings.js",
        "views/sign-in.js",
        "views/tenant.js",
        "views/tokens.js",
        "views/usage.js",
    ]
);

/// `scripts/cargo` sets the variable to the folder that `scripts/console-libraries` fills.
const LIBRARIES: &[(&str, &str)] = files!(
    "/console/libraries/",
    env!("FLINT_CONSOLE_LIBRARIES"),
    ["chart.js", "chart.js.copyright"]
);

/// The console loads nothing from another origin. With no trusted type, the browser also refuses to
/// parse a string as markup, so a mistake in a script cannot turn a name or a log line into any.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

fn content_type(path: &str) -> &'static str {
    match path.rsplit_once('.') {
        None => "text/html; charset=utf-8",
        Some((_, "js")) => "text/javascript; charset=utf-8",
        Some((_, "css")) => "text/css; charset=utf-8",
        Some((_, "svg")) => "image/svg+xml",
        Some(_) => "text/plain; charset=utf-8",
    }
}

pub fn routes() -> Router {
    [&[PAGE], OWN_FILES, LIBRARIES].into_iter().flatten().fold(Router::new(), |routes, file| {
        let (path, text) = *file;
        let headers = [
            (header::CONTENT_TYPE, content_type(path)),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            // After an upgrade, a browser must not mix old modules with new ones.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        routes.route(path, get((headers, text)))
    })
}
