//! What is taken from and added to the headers, in each direction.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::{
    HeaderMap, HeaderName, HeaderValue, Method,
    header::{self, Entry},
    uri::Authority,
};

const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const X_FORWARDED_URI: HeaderName = HeaderName::from_static("x-forwarded-uri");

/// A browser cannot set headers on a WebSocket, so Kubernetes lets it send its token as a subprotocol.
const TOKEN_PROTOCOL: &[u8] = b"base64url.bearer.authorization.k8s.io.";

pub(crate) fn size(headers: &HeaderMap) -> usize {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum()
}

fn items<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let items =
        headers.get_all(name).into_iter().flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    items.map(<[u8]>::trim_ascii)
}

/// The protocol that a request wants to switch to.
pub(crate) fn upgrade(headers: &HeaderMap) -> Option<HeaderValue> {
    let is_meant =
        || items(headers, &header::CONNECTION).any(|option| option.eq_ignore_ascii_case(b"upgrade"));
    headers.get(header::UPGRADE).filter(|_| is_meant()).cloned()
}

pub(crate) fn set_upgrade(headers: &mut HeaderMap, protocol: HeaderValue) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, protocol);
}

/// Moves a token out of `Sec-WebSocket-Protocol`, and into `Authorization` if that is free.
pub(crate) fn lift_websocket_token(headers: &mut HeaderMap) {
    let protocols = || items(headers, &header::SEC_WEBSOCKET_PROTOCOL);
    let Some(encoded) = protocols().find_map(|protocol| protocol.strip_prefix(TOKEN_PROTOCOL)) else {
        return;
    };
    let token = BASE64_URL_SAFE_NO_PAD
        .decode(encoded)
        .ok()
        .and_then(|token| joined([b"Bearer".as_slice(), &token], " "));
    let others = joined(protocols().filter(|protocol| !protocol.starts_with(TOKEN_PROTOCOL)), ", ");
    headers.remove(header::SEC_WEBSOCKET_PROTOCOL);
    headers.extend(
        others.filter(|others| !others.is_empty()).map(|others| (header::SEC_WEBSOCKET_PROTOCOL, others)),
    );
    if let Some(token) = token {
        headers.entry(header::AUTHORIZATION).or_insert(token);
    }
}

fn joined<'a>(parts: impl IntoIterator<Item = &'a [u8]>, separator: &str) -> Option<HeaderValue> {
    HeaderValue::try_from(parts.into_iter().collect::<Vec<_>>().join(separator.as_bytes())).ok()
}

/// Removes the headers that speak of one connection, and those that `is_withheld` names.
fn strip(headers: &mut HeaderMap, is_withheld: impl Fn(&str) -> bool) {
    if let Entry::Occupied(options) = headers.entry(header::CONNECTION) {
        let is_plain = |value: &HeaderValue| value == "keep-alive" || value == "close";
        if options.iter().all(is_plain) {
            options.remove();
        } else {
            let named =
                items(headers, &header::CONNECTION).filter_map(|name| HeaderName::from_bytes(name).ok());
            named
                .chain([header::CONNECTION])
                .collect::<Vec<_>>()
                .iter()
                .for_each(|name| drop(headers.remove(name)));
        }
    }
    let is_dropped = |name: &&HeaderName| match name.as_str() {
        "keep-alive"
        | "proxy-authenticate"
        | "proxy-authorization"
        | "proxy-connection"
        | "transfer-encoding"
        | "upgrade" => true,
        name => is_withheld(name),
    };
    // Most messages have none, and then nothing is allocated.
    for name in headers.keys().filter(is_dropped).cloned().collect::<Vec<_>>() {
        // A length beside a transfer coding is not the length of what follows.
        if name == header::TRANSFER_ENCODING {
            headers.remove(header::CONTENT_LENGTH);
        }
        headers.remove(name);
    }
}

/// The facts about a request that its backend is told.
pub(crate) struct Forwarding<'a> {
    pub(crate) method: &'a Method,
    pub(crate) authority: Option<&'a Authority>,
    pub(crate) path: &'a str,
    pub(crate) peer: &'a HeaderValue,
    pub(crate) has_body: bool,
}

pub(crate) fn for_backend(headers: &mut HeaderMap, request: &Forwarding<'_>) {
    let takes_trailers = items(headers, &header::TE).any(|coding| coding.eq_ignore_ascii_case(b"trailers"));
    headers.remove(header::AUTHORIZATION);
    strip(headers, |name| name == "te" || name.starts_with("impersonate-") || name.starts_with("x-remote-"));
    if takes_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }

    // HTTP/2 has the host in its URL, may split cookies, and needs no length.
    if let Some(host) = request.authority.and_then(|host| HeaderValue::from_str(host.as_str()).ok()) {
        headers.insert(header::HOST, host);
        merge(headers, header::COOKIE, "; ");
    }
    match (request.has_body, request.method) {
        (true, _) if headers.contains_key(header::CONTENT_LENGTH) => None,
        (true, _) => headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked")),
        (false, &Method::POST | &Method::PUT | &Method::PATCH) => {
            headers.insert(header::CONTENT_LENGTH, HeaderValue::from_static("0"))
        }
        (false, _) => headers.remove(header::CONTENT_LENGTH),
    };

    if headers.append(X_FORWARDED_FOR, request.peer.clone()) {
        merge(headers, X_FORWARDED_FOR, ", ");
    }
    match HeaderValue::from_str(request.path) {
        Ok(path) => headers.insert(X_FORWARDED_URI, path),
        Err(_) => headers.remove(X_FORWARDED_URI),
    };
}

fn merge(headers: &mut HeaderMap, name: HeaderName, separator: &str) {
    let values = headers.get_all(&name);
    if values.iter().nth(1).is_some()
        && let Some(one) = joined(values.iter().map(HeaderValue::as_bytes), separator)
    {
        headers.insert(name, one);
    }
}

pub(crate) fn for_client(headers: &mut HeaderMap) {
    // All Services share the proxy's origin, so none may open it to other sites.
    strip(headers, |name| {
        matches!(
            name.strip_prefix("access-control-allow-"),
            Some("origin" | "methods" | "headers" | "credentials")
        )
    });
    // A shared cache must not hand an authorised answer to someone else.
    headers.append(header::CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn no_header_panics_or_carries_a_credential_to_the_backend(
        given in proptest::collection::vec((
            "connection|upgrade|te|cookie|authorization|sec-websocket-protocol|x-forwarded-for|impersonate-user",
            r"(base64url\.bearer\.authorization\.k8s\.io\.|upgrade|close|Cg|[, ]|[!-~é]){0,5}",
        ), 0..6),
    ) {
        let pairs = given.iter().map(|(name, value)| (name.parse().unwrap(), value.as_bytes().try_into().unwrap()));
        let (mut headers, peer): (HeaderMap, _) = (pairs.collect(), HeaderValue::from_static("10.0.0.1"));
        lift_websocket_token(&mut headers);
        for_backend(&mut headers, &Forwarding { method: &Method::GET, authority: None, path: "/", peer: &peer, has_body: false });
        assert!(upgrade(&headers).is_none());
        assert!(!headers.contains_key("authorization") && !headers.contains_key("impersonate-user"));
        assert!(!items(&headers, &header::SEC_WEBSOCKET_PROTOCOL).any(|item| item.starts_with(TOKEN_PROTOCOL)));
    }
}
