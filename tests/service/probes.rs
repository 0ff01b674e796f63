//! Health, readiness and reflection.

use futures_util::stream;
use prost::Message;
use prost_types::FileDescriptorProto;
use prost_types::field_descriptor_proto::Type;
use tonic::Code;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

use crate::support::{Postgres, Rategate, call, eventually, request};

const ENVOY: &str = "envoy.service.ratelimit.v3.RateLimitService";
const BACKEND: &str = "rategate.v1.RateLimiter";

async fn assert_grpc_health(server: &Rategate, status: ServingStatus) {
    let mut client = HealthClient::new(server.grpc.0.clone());
    for service in ["", ENVOY, BACKEND] {
        let question = HealthCheckRequest {
            service: service.into(),
        };
        let answer = client.check(question).await.unwrap().into_inner();
        assert_eq!(answer.status(), status, "{service:?}");
    }
}

#[tokio::test]
async fn until_the_rules_have_loaded_it_is_alive_but_not_ready_and_calls_are_unavailable() {
    let mut postgres = Postgres::start().await;
    postgres.kill();
    let mut server = Rategate::builder().postgres(&postgres).spawn();
    eventually("it is alive", async || {
        server.probe("/healthz").await == Some(200)
    })
    .await;
    assert_eq!(server.probe("/readyz").await, Some(503));
    assert_grpc_health(&server, ServingStatus::NotServing).await;
    let backend = server.grpc.send(call("orders", "ann")).await.unwrap_err();
    let envoy = server
        .grpc
        .envoy(request("shop", &["user=ann"]))
        .await
        .unwrap_err();
    assert_eq!([backend.code(), envoy.code()], [Code::Unavailable; 2]);

    postgres.restart().await;
    server.wait_until_ready().await;
    assert_grpc_health(&server, ServingStatus::Serving).await;
    assert!(server.grpc.check("orders", "ann").await.allowed);
}

async fn reflect(server: &Rategate, question: MessageRequest) -> MessageResponse {
    let question = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(question),
    };
    let mut client = ServerReflectionClient::new(server.grpc.0.clone());
    let answers = client
        .server_reflection_info(stream::iter([question]))
        .await;
    let answer = answers.unwrap().into_inner().message().await.unwrap();
    answer.unwrap().message_response.unwrap()
}

#[tokio::test]
async fn reflection_lists_the_services_and_shows_entries_as_text() {
    let server = Rategate::builder().start().await;
    let answer = reflect(&server, MessageRequest::ListServices(String::new())).await;
    let MessageResponse::ListServicesResponse(list) = answer else {
        panic!("{answer:?}")
    };
    for service in [ENVOY, BACKEND, "grpc.health.v1.Health"] {
        assert!(
            list.service.iter().any(|listed| listed.name == service),
            "{list:?}"
        );
    }

    let file = async |question| match reflect(&server, question).await {
        MessageResponse::FileDescriptorResponse(found) => {
            FileDescriptorProto::decode(&*found.file_descriptor_proto[0]).unwrap()
        }
        other => panic!("{other:?}"),
    };
    let envoy = file(MessageRequest::FileContainingSymbol(ENVOY.into())).await;
    let mut nested = envoy
        .message_type
        .iter()
        .flat_map(|message| &message.nested_type);
    let entry = nested.find(|message| message.name() == "Entry").unwrap();
    let types: Vec<_> = entry.field.iter().map(|field| field.r#type()).collect();
    assert_eq!(types, [Type::String; 2]);
    for import in &envoy.dependency {
        assert_eq!(
            file(MessageRequest::FileByFilename(import.clone()))
                .await
                .name(),
            import
        );
    }
}
