import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;

/** Posts each argument as a chat. The default client offers to upgrade to h2c with each. */
public class JavaClient {
    public static void main(String[] bodies) throws Exception {
        HttpClient client = HttpClient.newHttpClient();
        for (String body : bodies) {
            HttpRequest request = HttpRequest
                .newBuilder(URI.create(System.getenv("BEAMSPLIT_URL") + "/chat/completions"))
                .header("Authorization", "Bearer " + System.getenv("BEAMSPLIT_API_KEY"))
                .header("Content-Type", "application/json")
                .POST(HttpRequest.BodyPublishers.ofString(body))
                .build();
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
