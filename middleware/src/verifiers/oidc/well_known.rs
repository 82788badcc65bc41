//! Recognizes well-known providers by their URL or discovery document, to learn whether they are
//! public and which claims they send.

use url::Url;

use crate::outbound::discovery::ServerMetadata;

/// Hosts that sign for all their customers' workloads under one issuer, or for anyone with an account.
const SHARED: [&str; 12] = [
    "accounts.google.com",
    "agent.buildkite.com",
    "api.pulumi.com",
    "app.terraform.io",
    "appleid.apple.com",
    "gitlab.com",
    "login.live.com",
    "oidc.codefresh.io",
    "scalr.io",
    "vstoken.actions.githubusercontent.com",
    "www.facebook.com",
    "www.linkedin.com",
];
/// Hosts that sign for all their customers, unless the issuer's path names one customer.
const SHARED_AT_ROOT: [&str; 2] = ["token.actions.githubusercontent.com", "oidc.vercel.com"];
/// Domains of tenants that are made for people to sign themselves up.
const SIGN_UP: [&str; 4] = [
    "auth0.com",
    "b2clogin.com",
    "ciamlogin.com",
    "securetoken.google.com",
];
const ENTRA: [&str; 4] = [
    "login.microsoftonline.com",
    "login.microsoftonline.us",
    "login.windows.net",
    "sts.windows.net",
];
/// Entra ID's tenants that are open to everyone. The two ids are the tenants of personal Microsoft
/// accounts.
const ENTRA_SHARED: [&str; 5] = [
    "common",
    "consumers",
    "organizations",
    "9188040d-6c67-4c5b-b112-36a304b66dad",
    "f8cdef31-a31e-4b4a-93e4-5f571e91255a",
];
/// Domains whose access tokens have no `preferred_username`, whatever discovery says about their ID
/// tokens.
const WITHOUT_USERNAMES: [&str; 7] = [
    "accounts.google.com",
    "auth0.com",
    "okta.com",
    "okta-emea.com",
    "oktapreview.com",
    "token.actions.githubusercontent.com",
    "zitadel.cloud",
];

/// An issuer's host and path, in lower case. Both are empty if it is no URL.
#[derive(Default)]
pub struct IssuerUrl {
    host: String,
    path: String,
}

impl IssuerUrl {
    pub fn of(issuer: &str) -> Self {
        // Google also spells its issuer without a scheme.
        let Ok(url) = Url::parse(issuer).or_else(|_| Url::parse(&format!("https://{issuer}")))
        else {
            return Self::default();
        };
        let host = url
            .host_str()
            .unwrap_or_default()
            .trim_end_matches('.')
            .to_owned();
        Self {
            host,
            path: url.path().trim_matches('/').to_ascii_lowercase(),
        }
    }

    /// Whether a stranger can get a token for our audience.
    pub fn is_public(&self) -> bool {
        let host = self.host.as_str();
        let tenant = self.path.split('/').next().unwrap_or_default();
        SHARED.contains(&host)
            || (SHARED_AT_ROOT.contains(&host) && tenant.is_empty())
            || (ENTRA.contains(&host) && ENTRA_SHARED.contains(&tenant))
            || self.is_under(&SIGN_UP)
            || self.is_cognito()
    }

    /// Returns whether the issuer is a Kubernetes cluster, judging by the usual host names.
    pub fn is_cluster(&self) -> bool {
        self.host.starts_with("kubernetes.default")
            || self.host.starts_with("oidc.eks.")
            || self.is_under(&["container.googleapis.com", "oic.prod-aks.azure.com"])
    }

    /// Returns whether the issuer is a Cognito user pool, which lets people sign up by default.
    fn is_cognito(&self) -> bool {
        self.host.contains("cognito-idp.") && self.is_under(&["amazonaws.com"])
    }

    /// Returns whether the issuer's access tokens can have a `preferred_username`, if that is
    /// known.
    pub fn sends_usernames(&self) -> Option<bool> {
        let is_keycloak = self.path.rsplit('/').nth(1) == Some("realms");
        if self.is_okta() || self.is_cognito() || self.is_under(&WITHOUT_USERNAMES) {
            Some(false)
        } else {
            is_keycloak.then_some(true)
        }
    }

    /// Returns whether the issuer is an Okta authorization server. It goes by the path, which is
    /// the same on a custom domain.
    pub fn is_okta(&self) -> bool {
        self.path == "oauth2/default" || self.path.starts_with("oauth2/aus")
    }

    /// Returns whether the host is one of `domains`, or a subdomain of one.
    fn is_under(&self, domains: &[&str]) -> bool {
        let mut rests = domains
            .iter()
            .filter_map(|domain| self.host.strip_suffix(domain));
        rests.any(|rest| rest.is_empty() || rest.ends_with('.'))
    }
}

/// Returns whether `document` is an Auth0 tenant's, on any domain. No standard has this member.
pub fn is_auth0(document: &ServerMetadata) -> bool {
    document.text("mfa_challenge_endpoint").is_some()
        || IssuerUrl::of(document.issuer()).is_under(&["auth0.com"])
}

/// Returns whether `document` shows a tenant that is made for people to sign themselves up, even
/// though its URL is on the customer's own domain.
pub fn shows_sign_up(document: &ServerMetadata) -> bool {
    let login = IssuerUrl::of(document.text("authorization_endpoint").unwrap_or_default());
    // Azure AD B2C puts the user flow into the path, and every flow's name has this prefix.
    let is_b2c = login.path.split('/').any(|part| part.starts_with("b2c_1"));
    is_auth0(document) || is_b2c || login.is_under(&SIGN_UP)
}
