package rategate.spring;

import io.grpc.ChannelCredentials;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.ManagedChannel;
import io.grpc.Status;
import io.grpc.TlsChannelCredentials;
import io.grpc.stub.StreamObserver;
import java.time.Duration;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.BiConsumer;
import org.springframework.beans.factory.DisposableBean;
import org.springframework.boot.ssl.SslBundle;
import org.springframework.boot.ssl.SslBundles;
import rategate.v1.RateLimiterGrpc;
import rategate.v1.RateLimiterGrpc.RateLimiterStub;
import reactor.core.Disposable;
import reactor.core.scheduler.Schedulers;

/** A gRPC channel to every replica behind one name, which is kept connected. */
final class Connection implements DisposableBean {
  private final String address;
  private final AtomicReference<ManagedChannel> channel = new AtomicReference<>();
  private final Disposable reconnecting;

  Connection(RategateProperties properties, SslBundles bundles) {
    address = properties.address();
    var bundle = properties.ssl().bundle();
    if (!properties.ssl().isOn()) {
      channel.set(open(InsecureChannelCredentials.create()));
    } else if (bundle == null) {
      channel.set(open(TlsChannelCredentials.create()));
    } else {
      channel.set(open(credentials(bundles.getBundle(bundle))));
      bundles.addBundleUpdateHandler(
          bundle, renewed -> channel.getAndSet(open(credentials(renewed))).shutdown());
    }
    reconnecting =
        Schedulers.parallel().schedulePeriodically(this::reconnect, 1, 1, TimeUnit.SECONDS);
  }

  /** Starts a call, which fails with a {@code StatusRuntimeException} once its time is up. */
  <T> CompletableFuture<T> call(
      Duration timeout, BiConsumer<RateLimiterStub, StreamObserver<T>> method) {
    var reply = new Reply<T>(new CompletableFuture<>());
    method.accept(RateLimiterGrpc.newStub(channel.get()).withDeadlineAfter(timeout), reply);
    return reply.future();
  }

  @Override
  public void destroy() throws InterruptedException {
    reconnecting.dispose();
    // The last responses' holds may still be on their way.
    channel.get().shutdown().awaitTermination(2, TimeUnit.SECONDS);
  }

  private ManagedChannel open(ChannelCredentials credentials) {
    return Grpc.newChannelBuilder(address, credentials)
        .defaultLoadBalancingPolicy("round_robin")
        // Takes a silent replica out of the rotation. gRPC pings no more often than this.
        .keepAliveTime(10, TimeUnit.SECONDS)
        .keepAliveTimeout(2, TimeUnit.SECONDS)
        .keepAliveWithoutCalls(true)
        // A gateway's filters do not block, so they can go on in the thread that read the answer.
        .directExecutor()
        .build();
  }

  /**
   * Left alone, gRPC waits up to two minutes between attempts, and looks the name up again only
   * when a connection ends, so that new replicas would get no calls.
   */
  private void reconnect() {
    var current = channel.get();
    current.resetConnectBackoff();
    current.getState(/* requestConnection= */ true);
  }

  private static ChannelCredentials credentials(SslBundle bundle) {
    return TlsChannelCredentials.newBuilder()
        .keyManager(bundle.getManagers().getKeyManagers())
        .trustManager(bundle.getManagers().getTrustManagers())
        .build();
  }

  private record Reply<T>(CompletableFuture<T> future) implements StreamObserver<T> {
    @Override
    public void onNext(T answer) {
      future.complete(answer);
    }

    @Override
    public void onError(Throwable error) {
      future.completeExceptionally(error);
    }

    @Override
    public void onCompleted() {
      if (!future.isDone()) {
        onError(Status.INTERNAL.withDescription("the answer is empty").asRuntimeException());
      }
    }
  }
}
