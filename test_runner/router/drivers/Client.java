// pgJDBC as a client. test_drivers.py describes what it does.
import java.sql.Connection;
import java.sql.DriverManager;
import java.util.Scanner;

public class Client {
    public static void main(String[] arguments) throws Exception {
        Connection session = null;
        for (var lines = new Scanner(System.in); lines.hasNextLine(); ) {
            if (lines.nextLine().equals("connect")) {
                session = DriverManager.getConnection(arguments[0]);
            }
            var insert = "insert into seen values (?) returning current_setting('port')";
            try (var statement = session.prepareStatement(insert)) {
                statement.setString(1, "pgJDBC");
                var rows = statement.executeQuery();
                rows.next();
                System.out.println(rows.getString(1));
            }
        }
    }
}
