//! The page's files, which are compiled into the program from the crate's `console` directory.

macro_rules! include_assets {
    ($($path:literal),* $(,)?) => {
        &[$(($path, include_str!(concat!("../../../console", $path)))),*]
    };
}

/// The URL path and the contents of each file.
const ASSETS: &[(&str, &str)] = include_assets![
    "/index.html",
    "/icon.svg",
    "/css/base.css",
    "/css/dashboard.css",
    "/css/dialogs.css",
    "/js/api.js",
    "/js/bucket-row.js",
    "/js/caller.js",
    "/js/caller-cards.js",
    "/js/chart.js",
    "/js/confirm.js",
    "/js/doctor.js",
    "/js/dom.js",
    "/js/explanation.js",
    "/js/format.js",
    "/js/guards.js",
    "/js/health.js",
    "/js/keyed-list.js",
    "/js/main.js",
    "/js/nodes.js",
    "/js/search.js",
    "/js/theme.js",
    "/js/top.js",
    "/js/traffic.js",
    "/vendor/uplot/LICENSE",
    "/vendor/uplot/uPlot.iife.min.js",
    "/vendor/uplot/uPlot.min.css",
];

pub struct Asset {
    pub content_type: &'static str,
    pub contents: &'static str,
}

pub fn find_asset(url_path: &str) -> Option<Asset> {
    let url_path = if url_path == "/" {
        "/index.html"
    } else {
        url_path
    };
    let (_, contents) = ASSETS.iter().find(|(path, _)| *path == url_path)?;
    let content_type = match url_path.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    };
    Some(Asset {
        content_type,
        contents,
    })
}
