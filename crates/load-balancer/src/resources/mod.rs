//! Azure's resources as typed values, and edits to them as JSON.
//!
//! The JSON that ARM returned stays the truth. Each kind of child declares the fields that we own, and
//! a write sets or removes those in place, so that whatever else the resource holds survives.

mod balancer;
mod balancer_write;
mod grant;
mod imagined;
mod json;
mod private_link;
mod public_ip;
mod security_group;
mod subnet;
mod tags;

pub(crate) use self::{
    balancer::{Balancer, Binding, Forwarding, Frontend, Member, Pool, Probe, ProbeProtocol, Rule},
    balancer_write::{BalancerEdit, PoolEdit},
    grant::{Effect, Grant, Port, Protocol, Sources, digest},
    imagined::{as_if_stored, with_pool, without_noise},
    json::{Edits, Placement},
    private_link::{NatAddress, Offer, PrivateLink, PrivateLinkEdit},
    public_ip::{IpTags, PublicIp, PublicIpEdit, PublicIps},
    security_group::{ForeignRule, ManagedRule, PRIORITIES, SecurityEdit, SecurityGroup, network},
    subnet::Subnet,
    tags::Tags,
};

pub(crate) const LOAD_BALANCERS: &str = "Microsoft.Network/loadBalancers";
pub(crate) const PUBLIC_IPS: &str = "Microsoft.Network/publicIPAddresses";
pub(crate) const PRIVATE_LINKS: &str = "Microsoft.Network/privateLinkServices";
pub(crate) const NICS: &str = "Microsoft.Network/networkInterfaces";
pub(crate) const SCALE_SETS: &str = "Microsoft.Compute/virtualMachineScaleSets";

pub(crate) const FRONTENDS: &str = "frontendIPConfigurations";
pub(crate) const RULES: &str = "loadBalancingRules";
pub(crate) const PROBES: &str = "probes";
pub(crate) const POOLS: &str = "backendAddressPools";
