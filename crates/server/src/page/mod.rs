//! The page at `/`: its files, and the routes that only it calls. They are no API, and change with it.

mod answer;
mod files;
mod markdown;
mod status;

use std::sync::Arc;

use axum::routing::{MethodRouter, get, post};

pub(crate) use self::files::{asking_for_key, is_asset, is_wanted, routes as file_routes};
use crate::service::Service;

pub(crate) fn routes() -> [(&'static str, MethodRouter<Arc<Service>>); 3] {
    [
        ("/page/status", get(status::answer)),
        ("/page/answer", post(answer::answer)),
        ("/page/markdown", post(markdown::answer)),
    ]
}
