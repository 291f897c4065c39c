"""The bundled trainers. They share all but `tasks/`, where a task gives its data, network, loss and measure."""
