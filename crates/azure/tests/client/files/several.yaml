# Two load balancers, in another subscription
tenantId: home
subscriptionId: compute
networkResourceSubscriptionID: network
networkResourceTenantID: other
aadClientId: app
aadClientSecret: 0123
resourceGroup: no
location: West Europe
disableOutboundSNAT: yes
loadBalancerBackendPoolConfigurationType: nodeip
clusterServiceLoadBalancerHealthProbeMode: Shared
clusterServiceSharedLoadBalancerHealthProbePort: 10356
tagsMap:
  version: 1.10
multipleStandardLoadBalancerConfigurations:
  - name: kubernetes
    primaryVMSet: pool
  - Name: second
    primaryVmSet: batch
    allowServicePlacement: false
    nodeSelector:
      matchLabels:
        gpu: true
      matchExpressions:
        - key: zone
          operator: NotIn
          values: [1, 2]
