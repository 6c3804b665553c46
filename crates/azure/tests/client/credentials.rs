//! Every kind of credential and cloud, against the simulator's Entra.

use std::{fs, sync::LazyLock, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use lazuli_azure::{Arm, Environment, Precondition, ResourceId};
use lazuli_azure_sim::{CLIENT_ID, CallKind, Fault, Latencies, Settings, TENANT_ID};
use lazuli_error::{Kind, Result, Subject};
use p12_keystore::{Certificate, KeyStore, KeyStoreEntry, PrivateKey, PrivateKeyChain};
use rcgen::{CertificateParams, KeyPair};
use serde_json::json;
use tempfile::NamedTempFile;

use crate::{
    damage::paused,
    script::{Answer, Script, balancer},
    simulated::Azure,
};

struct Identity {
    certificate: rcgen::Certificate,
    key: KeyPair,
}

static IDENTITIES: LazyLock<[Identity; 2]> = LazyLock::new(|| {
    std::array::from_fn(|_| {
        let key = KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap();
        Identity { certificate: CertificateParams::default().self_signed(&key).unwrap(), key }
    })
});

impl Identity {
    fn pem(&self) -> String {
        self.key.serialize_pem() + &self.certificate.pem()
    }

    fn pkcs12(&self, password: &str) -> Vec<u8> {
        let key = PrivateKey::from_der(&self.key.serialize_der()).unwrap();
        let chain =
            PrivateKeyChain::new(vec![1], key, [Certificate::from_der(self.certificate.der()).unwrap()]);
        let mut store = KeyStore::new();
        store.add_entry("client", KeyStoreEntry::PrivateKeyChain(chain));
        store.writer(password).encryption_iterations(10).mac_iterations(10).write().unwrap()
    }
}

fn file(content: impl AsRef<[u8]>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    file
}

/// A call that needs a new token.
async fn sign_in(azure: &Azure, arm: &Arm) -> Result<()> {
    azure.sim.expire_tokens();
    arm.get(&azure.cluster.vnet_id().parse()?).await.map(|network| assert!(network.is_some()))
}

#[tokio::test(start_paused = true)]
async fn a_secret_signs_in_until_it_is_replaced() {
    let azure = Azure::new(Settings::default());
    azure.sim.set_client_secret(CLIENT_ID, "a&b=c +%é~");
    for tenant in [TENANT_ID, "adfs"] {
        sign_in(&azure, &azure.arm(json!({"tenantId": tenant, "aadClientSecret": "a&b=c +%é~"})).await)
            .await
            .unwrap();
    }
    let error = sign_in(&azure, &azure.arm(json!({})).await).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.subject(), error.code()),
        (Kind::Denied, &Subject::Caller, Some("invalid_client"))
    );
}

#[tokio::test(start_paused = true)]
async fn a_workload_token_rotates_for_hours_without_a_refused_call() {
    let azure = Azure::new(Settings { token_lifetime: Duration::from_secs(3600), ..Settings::default() });
    let token = file("");
    let environment =
        Environment::from_iter([("AZURE_FEDERATED_TOKEN_FILE", token.path().to_str().unwrap())]);
    let arm = azure.arm_in(json!({"aadClientSecret": "unused"}), &environment).await;
    for minute in 0..300 {
        fs::write(&token, format!("jwt-{minute}\n")).unwrap();
        azure.sim.set_federated_token(CLIENT_ID, &format!("jwt-{minute}"));
        arm.get(&azure.cluster.vnet_id().parse().unwrap()).await.unwrap();
        tokio::time::sleep(Duration::from_secs(60)).await;
    }
    let calls = azure.sim.calls();
    assert_eq!(calls.iter().filter(|call| call.kind == CallKind::Token).count(), 6);
    assert!(calls.iter().all(|call| call.status == 200));
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_managed_identity_signs_in() {
    let azure = Azure::new(Settings::default());
    let resource = azure.group.provided("Microsoft.ManagedIdentity/userAssignedIdentities", "ccm");
    azure.sim.add_managed_identity(resource.as_str());
    let with = async |id| {
        azure.arm(json!({"useManagedIdentityExtension": true, "userAssignedIdentityID": id})).await
    };
    for (id, parameter) in
        [("", None), (CLIENT_ID, Some("client_id")), (resource.as_str(), Some("msi_res_id"))]
    {
        azure.sim.clear_calls();
        sign_in(&azure, &with(id).await).await.unwrap();
        let asked = azure.sim.calls().into_iter().find(|call| call.kind == CallKind::Token).unwrap();
        assert_eq!(asked.query.split('&').nth(2), parameter.map(|name| format!("{name}={id}")).as_deref());
    }
    assert!(
        sign_in(&azure, &with("unassigned").await)
            .await
            .unwrap_err()
            .summary()
            .contains("userAssignedIdentityID")
    );
}

#[tokio::test(start_paused = true)]
async fn a_certificate_signs_in_from_any_container_and_rotates() {
    let azure = Azure::new(Settings::default());
    let ([old, new], path) = (&*IDENTITIES, file(""));
    let shuffled = format!("\u{feff}{}{}", new.certificate.pem(), old.pem()).replace('\n', "\r\n");
    for tenant in [TENANT_ID, "adfs"] {
        let settings = json!({"tenantId": tenant, "aadClientSecret": null, "aadClientCertPath": path.path(), "aadClientCertPassword": "pw"});
        let arm = azure.arm(settings).await;
        for (identity, bytes) in
            [(old, old.pem().into()), (new, new.pkcs12("pw")), (old, shuffled.clone().into())]
        {
            fs::write(&path, bytes).unwrap();
            azure.sim.set_client_certificate(CLIENT_ID, identity.certificate.der());
            sign_in(&azure, &arm).await.unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_certificate_file_is_named_and_not_shown() {
    let (azure, [one, other]) = (Azure::new(Settings::default()), &*IDENTITIES);
    let elliptic = KeyPair::generate().unwrap().serialize_pem();
    for (bytes, complaint) in [
        (one.pkcs12("other"), "check aadClientCertPassword"),
        (one.certificate.pem().into(), "private key"),
        ((one.key.serialize_pem() + &other.certificate.pem()).into(), "no certificate for its private key"),
        (elliptic.into(), "not an RSA key"),
        (vec![0; 2 << 20], "over the limit"),
    ] {
        let path = file(bytes);
        let settings = json!({"aadClientSecret": null, "aadClientCertPath": path.path(), "aadClientCertPassword": "hunter2"});
        let error = sign_in(&azure, &azure.arm(settings).await).await.unwrap_err();
        assert_eq!(error.subject(), &Subject::setting("aadClientCertPath"));
        assert!(error.message().contains(complaint) && !error.message().contains("hunter2"), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_identity_file_brings_its_own_application() {
    let (azure, identity) = (Azure::new(Settings::default()), &IDENTITIES[0]);
    azure.sim.set_client_certificate("own", identity.certificate.der());
    let secret = BASE64_STANDARD.encode(identity.pkcs12(""));
    let content = json!({"client_id": "own", "tenant_id": TENANT_ID, "authentication_endpoint": "https://entra.test/", "client_secret": secret});
    let path = file(content.to_string());
    sign_in(
        &azure,
        &azure.arm(json!({"aadClientSecret": "", "aadMSIDataPlaneIdentityPath": path.path()})).await,
    )
    .await
    .unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_token_that_expires_during_an_operation_is_replaced() {
    let azure = Azure::new(Settings { latencies: Latencies::Azure, ..Settings::default() });
    azure.sim.inject(Fault::hook(|sim| sim.expire_tokens()).kind(CallKind::Poll).once());
    azure.create(&azure.arm(json!({})).await, &azure.address("a")).await.unwrap();
    assert_eq!(
        (azure.sim.writes(), azure.sim.calls().iter().filter(|call| call.status == 401).count()),
        (1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_nic_joins_a_pool_in_another_tenant() {
    let azure = Azure::new(Settings::default());
    let nic: ResourceId = azure.cluster.add_vm("vm").unwrap().nic_id.parse().unwrap();
    let (group, location) = (ResourceId::group("far", "network"), &azure.config(json!({}))["location"]);
    azure.sim.add_subscription("far", "other");
    azure.sim.put(group.as_str(), json!({"location": location})).unwrap();
    let arm =
        azure.arm(json!({"networkResourceSubscriptionID": "far", "networkResourceTenantID": "other"})).await;

    let (address, balancer) = (
        group.provided("Microsoft.Network/publicIPAddresses", "ip"),
        group.provided("Microsoft.Network/loadBalancers", "lb"),
    );
    azure.create(&arm, &address).await.unwrap();
    let frontend = json!({"name": "f", "properties": {"publicIPAddress": {"id": address}}});
    let properties =
        json!({"frontendIPConfigurations": [frontend], "backendAddressPools": [{"name": "pool"}]});
    let body = json!({"location": location, "sku": {"name": "Standard"}, "properties": properties});
    arm.put(&balancer, &body, Precondition::Absent).await.unwrap();

    let mut body = arm.get(&nic).await.unwrap().unwrap().to_value().unwrap();
    body["properties"]["ipConfigurations"][0]["properties"]["loadBalancerBackendAddressPools"] =
        json!([{"id": balancer.child("backendAddressPools", "pool")}]);
    let alone = azure.arm(json!({})).await.put(&nic, &body, Precondition::None).await.unwrap_err();
    assert_eq!(alone.code(), Some("LinkedAuthorizationFailed"));
    arm.put(&nic, &body, Precondition::None).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_custom_cloud_is_discovered_once_it_answers_or_read_from_a_file() {
    let azure = Azure::new(Settings::default());
    azure.sim.inject(Fault::internal_error().kind(CallKind::Discovery).once());
    let arm = azure.arm(json!({"cloud": "azurecloud"})).await;
    assert_eq!(sign_in(&azure, &arm).await.unwrap_err().kind(), Kind::Transient);
    sign_in(&azure, &arm).await.unwrap();

    let error = sign_in(&azure, &azure.arm(json!({"cloud": "Contoso"})).await).await.unwrap_err();
    assert_eq!(error.subject(), &Subject::setting("cloud"));

    let endpoints = json!({"resourceManagerEndpoint": "https://a.test", "activeDirectoryEndpoint": "https://b.test/", "tokenAudience": "https://a.test/"});
    let path = file(format!("\u{feff}{endpoints}"));
    let environment = Environment::from_iter([("AZURE_ENVIRONMENT_FILEPATH", path.path().to_str().unwrap())]);
    azure.sim.inject(Fault::internal_error().kind(CallKind::Discovery));
    let arm =
        azure.arm_in(json!({"cloud": "AzureStackCloud", "disableAzureStackCloud": true}), &environment).await;
    sign_in(&azure, &arm).await.unwrap();
}

proptest::proptest! {
    #![proptest_config(proptest::prelude::ProptestConfig::with_cases(100))]

    #[test]
    fn a_damaged_certificate_file_signs_or_is_named(is_pem: bool, is_cut: bool, at: proptest::sample::Index, byte: u8) {
        let mut bytes = if is_pem { IDENTITIES[0].pem().into() } else { IDENTITIES[0].pkcs12("pw") };
        *at.get_mut(&mut bytes) = byte;
        if is_cut {
            bytes.truncate(at.index(bytes.len()));
        }
        let path = file(bytes);
        let settings = json!({"aadClientSecret": null, "aadClientCertPath": path.path(), "aadClientCertPassword": "pw"});
        let read = async {
            let arm = Script::of([Answer::resource("Succeeded")]).arm_with(settings, Default::default()).await;
            arm.get(&balancer()).await
        };
        if let Err(error) = paused(read) {
            assert_eq!(error.subject(), &Subject::setting("aadClientCertPath"));
        }
    }
}
