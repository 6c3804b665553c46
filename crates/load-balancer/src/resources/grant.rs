//! What a security rule means, apart from its destinations.

use std::{
    collections::BTreeSet,
    hash::{Hash, Hasher},
    sync::Arc,
};

use lazuli_azure::IpFamily;
use md5::{Digest, Md5};

use crate::name::Name;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Protocol {
    Tcp,
    Udp,
    /// Azure has no word for SCTP.
    Any,
}

impl Protocol {
    const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Any];

    pub(super) fn parse(word: &Name) -> Option<Self> {
        Self::ALL.into_iter().find(|protocol| protocol.word().eq_ignore_ascii_case(word.as_str()))
    }

    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Tcp => "Tcp",
            Self::Udp => "Udp",
            Self::Any => "*",
        }
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self == other || self == Self::Any || other == Self::Any
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Port {
    pub(crate) protocol: Protocol,
    pub(crate) number: u16,
}

impl Port {
    /// The one port of the rule that denies everything.
    pub(crate) const ALL: Self = Self { protocol: Protocol::Any, number: 0 };

    pub(crate) fn new(protocol: Protocol, number: u16) -> Self {
        Self { protocol, number }
    }
}

/// One service tag, or ranges of one family. Their order is that of their text, as the hash needs it.
pub(crate) type Sources = Arc<BTreeSet<Name>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Effect {
    Allow,
    DenyAll,
    /// Someone has edited the rule into a shape that we never write.
    Other,
}

#[derive(Debug)]
pub(crate) struct Grant {
    /// The name of the rule that stands for it.
    pub(crate) name: Name,
    pub(crate) effect: Effect,
    pub(crate) sources: Sources,
    /// All of one protocol.
    pub(crate) ports: BTreeSet<Port>,
}

impl Grant {
    /// One grant for each protocol and set of sources.
    pub(crate) fn allowing(family: IpFamily, sources: &[Sources], ports: &BTreeSet<Port>) -> Vec<Arc<Self>> {
        let by_protocol = Protocol::ALL
            .map(|protocol| ports.iter().copied().filter(|port| port.protocol == protocol).collect());
        let grants = by_protocol.iter().filter(|ports: &&BTreeSet<_>| !ports.is_empty()).flat_map(|ports| {
            sources.iter().map(move |sources| {
                let mut grant = Self {
                    name: Name::new(""),
                    effect: Effect::Allow,
                    sources: sources.clone(),
                    ports: ports.clone(),
                };
                let sources: Vec<_> = sources.iter().map(Name::as_str).collect();
                let meaning = format!(
                    "{}_{}_{}",
                    grant.protocol().word(),
                    sources.join(","),
                    grant.port_texts().join(",")
                );
                grant.name = Name::new(format!("k8s-azure-lb_allow_{family}_{}", digest(&meaning)));
                Arc::new(grant)
            })
        });
        grants.collect()
    }

    pub(crate) fn denying_all(family: IpFamily) -> Arc<Self> {
        let (name, sources) =
            (Name::new(format!("k8s-azure-lb_deny-all_{family}")), Arc::new([Name::new("*")].into()));
        Arc::new(Self { name, effect: Effect::DenyAll, sources, ports: [Port::ALL].into() })
    }

    pub(super) fn protocol(&self) -> Protocol {
        self.ports.first().map_or(Protocol::Any, |port| port.protocol)
    }

    /// In the order of their text: 443 comes before 80.
    pub(super) fn port_texts(&self) -> Vec<String> {
        let mut texts: Vec<_> = self.ports.iter().map(|port| port.number.to_string()).collect();
        texts.sort();
        texts
    }

    /// Those of its ports for which `others` together do not say the same.
    pub(crate) fn ports_beyond<'a>(&'a self, others: &'a [Arc<Self>]) -> impl Iterator<Item = Port> {
        let is_among = others.iter().any(|other| **other == *self);
        let is_said = move |port: &Port, source: &Name| {
            let mut alike =
                others.iter().filter(|other| other.effect == self.effect && self.effect != Effect::Other);
            alike.any(|other| other.ports.contains(port) && other.sources.contains(source))
        };
        let ports = self.ports.iter().copied().filter(move |_| !is_among);
        ports.filter(move |port| !self.sources.iter().all(|source| is_said(port, source)))
    }
}

/// By meaning, whatever the name.
impl PartialEq for Grant {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
            || (self.effect, &self.ports, &self.sources) == (other.effect, &other.ports, &other.sources)
    }
}

impl Hash for Grant {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.effect, &self.ports, &self.sources).hash(state);
    }
}

pub(crate) fn digest(text: &str) -> String {
    hex::encode(Md5::digest(text))
}
