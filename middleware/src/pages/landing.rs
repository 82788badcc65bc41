//! Renders the pages at the root and at a route's URL. They tell a stranger what this is, and
//! nothing about other routes.

use askama::Template;
use http::header::{ACCEPT, CONTENT_LENGTH, VARY};
use http::{Response, StatusCode};

use super::frame::{Frame, render};
use super::listing::{ClientEntry, Listing};
use crate::base::body::Body;
use crate::base::error::ConfigError;
use crate::base::resource::Resource;

/// The pages for a browser that opens a gateway's root, a route's URL or an unknown path. Use them
/// for the requests that [`prefers_html`](super::prefers_html) picks.
#[derive(Clone, Debug)]
pub struct LandingPages {
    url: Resource,
    has_sign_in: bool,
}

/// How a person gets a token for a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// The person's MCP client signs them in at the gateway.
    SignIn,
    /// The person logs in at the route's identity provider.
    Provider,
    /// The person gets a token from the operator, or brings their own.
    Token,
}

#[derive(Template)]
#[template(path = "root.html")]
struct RootPage {
    frame: Frame,
    has_sign_in: bool,
    is_found: bool,
}

#[derive(Template)]
#[template(path = "route.html")]
struct RoutePage<'a> {
    frame: Frame,
    url: &'a str,
    signs_in: bool,
    needs_token: bool,
    entries: &'a [ClientEntry],
}

impl LandingPages {
    /// Creates the pages of the gateway at `public_url`.
    ///
    /// # Errors
    ///
    /// Fails unless `public_url` is an http or https URL without a user, query or fragment.
    pub fn new(public_url: &str) -> Result<Self, ConfigError> {
        Ok(Self {
            url: Resource::parse(public_url)?,
            has_sign_in: false,
        })
    }

    /// Makes the pages lead to the account page, for a gateway that has sign-in.
    #[must_use]
    pub fn with_sign_in(mut self) -> Self {
        self.has_sign_in = true;
        self
    }

    /// Returns the page for `/`.
    pub fn root(&self) -> Response<Body> {
        let mut response = render(StatusCode::OK, &self.root_page(true));
        response.headers_mut().append(VARY, ACCEPT.into());
        response
    }

    /// Replaces the body of a gate's 404 with a page that says so.
    pub fn not_found(&self, refusal: Response<Body>) -> Response<Body> {
        replace_body(refusal, &self.root_page(false))
    }

    /// Replaces the body of a gate's 401 with the page of the route at `url`. The status and the
    /// challenge stay. The page shows the listing's entries, and neither its title nor its
    /// description.
    pub fn route(
        &self,
        refusal: Response<Body>,
        url: &str,
        access: Access,
        listing: &Listing,
    ) -> Response<Body> {
        let page = RoutePage {
            frame: Frame::new(&self.url),
            url,
            signs_in: access == Access::SignIn,
            needs_token: access == Access::Token,
            entries: &listing.entries,
        };
        replace_body(refusal, &page)
    }

    fn root_page(&self, is_found: bool) -> RootPage {
        RootPage {
            frame: Frame::new(&self.url),
            has_sign_in: self.has_sign_in,
            is_found,
        }
    }
}

fn replace_body(refusal: Response<Body>, page: &impl Template) -> Response<Body> {
    let (mut head, _) = refusal.into_parts();
    let (page_head, body) = render(head.status, page).into_parts();
    head.headers.remove(CONTENT_LENGTH);
    head.headers.extend(page_head.headers);
    head.headers.append(VARY, ACCEPT.into());
    Response::from_parts(head, body)
}
