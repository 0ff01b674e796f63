package rategate.spring;

import java.time.Duration;
import org.jspecify.annotations.Nullable;
import org.springframework.boot.context.properties.ConfigurationProperties;
import org.springframework.boot.context.properties.bind.DefaultValue;
import org.springframework.util.Assert;

/**
 * The settings under {@code rategate}.
 *
 * @param address rategate's gRPC port, as {@code HOST:PORT}
 * @param domain the rules' domain
 * @param timeout the longest wait for a decision. The default leaves rategate time to give up on
 *     Redis and still answer
 * @param onFailure what becomes of a request when rategate gives no answer
 * @param ssl whether to use TLS, and with which certificates
 */
@ConfigurationProperties("rategate")
public record RategateProperties(
    String address,
    @DefaultValue("default") String domain,
    @DefaultValue("500ms") Duration timeout,
    @DefaultValue("allow") OnFailure onFailure,
    @DefaultValue Ssl ssl) {

  /** Stops the start on a mistake that would otherwise let every request through. */
  public RategateProperties {
    Assert.isTrue(
        address != null && address.matches("[^/\\s]+:\\d{1,5}"),
        "rategate.address must be HOST:PORT, such as localhost:8081");
    Assert.isTrue(timeout.isPositive(), "rategate.timeout must be above 0");
  }

  /** What becomes of a request when rategate gives no answer. */
  public enum OnFailure {
    ALLOW,
    DENY
  }

  /**
   * TLS, set as for Spring Boot's own clients.
   *
   * @param enabled by default, whether there is a bundle
   * @param bundle the name of an SSL bundle. Without one, the JVM's CAs are trusted
   */
  public record Ssl(@Nullable Boolean enabled, @Nullable String bundle) {
    boolean isOn() {
      return enabled == null ? bundle != null : enabled;
    }
  }
}
