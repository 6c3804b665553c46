//! Rewriting the links of a page while it streams.

use std::{
    borrow::Cow,
    io,
    pin::Pin,
    sync::{LazyLock, mpsc},
};

use async_compression::{Level, tokio::bufread};
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use http::{StatusCode, header, response::Parts};
use http_body_util::{BodyExt, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Body, Frame};
use lol_html::{
    AsciiCompatibleEncoding, MemorySettings, Selector,
    send::{Element, ElementContentHandlers, HtmlRewriter, Settings},
};
use tokio::io::{AsyncBufReadExt, AsyncRead};
use tokio_util::io::{ReaderStream, StreamReader};

use crate::links::Links;

/// The most that is held of one unfinished tag. Past it, the rest of the page passes as it is.
const LONGEST_TAG: usize = 1024 * 1024;
const CHUNK: usize = 16 * 1024;

/// The elements and attributes that the API server rewrites.
const LINKS: [(&str, &[&str]); 15] = [
    ("a, area, base, link", &["href"]),
    ("applet", &["codebase"]),
    ("audio, embed, script, source", &["src"]),
    ("blockquote, del, ins, q", &["cite"]),
    ("body", &["background"]),
    ("button", &["formaction"]),
    ("command", &["icon"]),
    ("form", &["action"]),
    ("frame, iframe", &["longdesc", "src"]),
    ("head", &["profile"]),
    ("html", &["manifest"]),
    ("img", &["longdesc", "src", "usemap"]),
    ("input", &["src", "usemap", "formaction"]),
    ("object", &["classid", "codebase", "data", "usemap"]),
    ("video", &["poster", "src"]),
];

static SELECTORS: LazyLock<Vec<(Selector, &[&str])>> = LazyLock::new(|| {
    LINKS.iter().filter_map(|(elements, attributes)| Some((elements.parse().ok()?, *attributes))).collect()
});

#[derive(Clone, Copy)]
pub(crate) enum Coding {
    Identity,
    Gzip,
    Deflate,
}

/// How an answer is packed, if it is a whole page that can be unpacked.
pub(crate) fn coding(answer: &Parts) -> Option<Coding> {
    let media_type =
        answer.headers.get(header::CONTENT_TYPE)?.as_bytes().split(|byte| *byte == b';').next()?;
    if !media_type.trim_ascii().eq_ignore_ascii_case(b"text/html")
        || answer.status == StatusCode::PARTIAL_CONTENT
    {
        return None;
    }
    let codings = answer.headers.get_all(header::CONTENT_ENCODING).iter();
    match codings.flat_map(|coding| coding.as_bytes().to_ascii_lowercase()).collect::<Vec<_>>().as_slice() {
        b"" | b"identity" => Some(Coding::Identity),
        b"gzip" | b"x-gzip" => Some(Coding::Gzip),
        b"deflate" => Some(Coding::Deflate),
        _ => None,
    }
}

type Chunks = Pin<Box<dyn Stream<Item = io::Result<Bytes>> + Send>>;

pub(crate) fn rewrite<B>(page: B, coding: Coding, links: Links) -> UnsyncBoxBody<Bytes, io::Error>
where
    B: Body<Data = Bytes, Error = hyper::Error> + Send + 'static,
{
    let page: Chunks = page.into_data_stream().map_err(io::Error::other).boxed();
    let rewritten = match coding {
        Coding::Identity => rewritten(page, links),
        packed => stream::once(repacked(page, packed, links)).try_flatten().boxed(),
    };
    StreamBody::new(rewritten.map_ok(Frame::data)).boxed_unsync()
}

async fn repacked(page: Chunks, coding: Coding, links: Links) -> io::Result<Chunks> {
    fn chunks(reader: impl AsyncRead + Send + 'static) -> Chunks {
        ReaderStream::with_capacity(reader, CHUNK).boxed()
    }
    let mut packed = StreamReader::new(page);
    let Some(first) = packed.fill_buf().await?.first().copied() else { return Ok(stream::empty().boxed()) };
    let through = |plain| StreamReader::new(rewritten(plain, links));
    Ok(match coding {
        // `deflate` is zlib to the standard and bare to the API server. Only zlib starts like this.
        Coding::Deflate if first & 0x8f == 8 => {
            let plain = through(chunks(bufread::ZlibDecoder::new(packed)));
            chunks(bufread::ZlibEncoder::with_quality(plain, Level::Fastest))
        }
        Coding::Deflate => {
            let plain = through(chunks(bufread::DeflateDecoder::new(packed)));
            chunks(bufread::DeflateEncoder::with_quality(plain, Level::Fastest))
        }
        Coding::Gzip | Coding::Identity => {
            let mut decoder = bufread::GzipDecoder::new(packed);
            decoder.multiple_members(true);
            chunks(bufread::GzipEncoder::with_quality(through(chunks(decoder)), Level::Fastest))
        }
    })
}

fn rewritten(page: Chunks, links: Links) -> Chunks {
    let (sink, output) = mpsc::channel::<Vec<u8>>();
    let mut rewriter =
        Some(HtmlRewriter::new(settings(&links), move |bytes: &[u8]| drop(sink.send(bytes.into()))));
    let mut step = move |chunk: Option<Bytes>| {
        let outcome = match (rewriter.take(), chunk) {
            (None, chunk) => return chunk.unwrap_or_default(),
            (Some(open), None) => open.end(),
            (Some(mut open), Some(chunk)) => open.write(&chunk).map(|()| rewriter = Some(open)),
        };
        // The rewriter has then put out, unchanged, all that it held.
        if let Err(error) = outcome {
            tracing::debug!(%error, "the rest of a page passes without being rewritten");
        }
        output.try_iter().collect::<Vec<_>>().concat().into()
    };
    let chunks_then_end = page.map_ok(Some).chain(stream::iter([Ok(None)]));
    // A small packed page can be huge, and must not keep the thread from its other connections.
    let fairly = chunks_then_end.then(async |chunk| (tokio::task::coop::consume_budget().await, chunk).1);
    fairly
        .map_ok(move |chunk| -> Bytes { step(chunk) })
        .try_filter(|bytes| std::future::ready(!bytes.is_empty()))
        .boxed()
}

fn settings(links: &Links) -> Settings<'static, 'static> {
    let memory = MemorySettings::new()
        .with_max_allowed_memory_usage(LONGEST_TAG)
        .with_graceful_bail_out_on_memory_limit_exceeded(true);
    let mut settings = Settings::new_send()
        .with_strict(false)
        .with_memory_settings(memory)
        .with_graceful_bail_out_on_content_handler_error(true);
    // Every byte has a character here, so a link in any ASCII-based encoding comes out as it went in.
    if let Some(lossless) = AsciiCompatibleEncoding::new(encoding_rs::WINDOWS_1252) {
        settings = settings.with_encoding(lossless);
    }
    SELECTORS.iter().fold(settings, |settings, (selector, attributes)| {
        let links = links.clone();
        let handler = ElementContentHandlers::default().element(move |element: &mut Element<'_, '_>| {
            for name in *attributes {
                if let Some(link) = element.get_attribute(name).and_then(|link| links.rewrite(&link)) {
                    element.set_attribute(name, &link)?;
                }
            }
            Ok(())
        });
        settings.append_element_content_handler((Cow::Borrowed(selector), handler))
    })
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn no_page_panics_or_depends_on_how_it_is_split(
        page in r#"(<a href=/x>|<a |<script>|<!--|href=|src=|[<>"'/ ]|\PC){0,16}"#,
        size in 1..8_usize,
    ) {
        let through = |size| {
            let chunks: Vec<_> = page.as_bytes().chunks(size).map(|chunk| Ok(Bytes::copy_from_slice(chunk))).collect();
            let links = Links { prefix: "/p".into(), host: "proxy".into(), backend: ([10, 0, 0, 1], 80).into() };
            let parts = rewritten(stream::iter(chunks).boxed(), links).try_collect::<Vec<_>>();
            futures::FutureExt::now_or_never(parts).unwrap().unwrap().concat()
        };
        assert_eq!(through(size), through(usize::MAX));
    }
}
