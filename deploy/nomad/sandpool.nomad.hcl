# Runs the daemon and its gateway on every node, and registers the gateway as the service `sandpool`.

variable "daemon" {
  default = "/usr/bin/sandpoold"
}

variable "cli" {
  default = "/usr/bin/sandpool"
}

variable "gateway" {
  default = "/opt/sandpool/bin/sandpool-gateway"
}

variable "settings" {
  description = "A folder on each node, with node.toml, keys.toml, cert.pem and key.pem"
  default     = "/etc/sandpool"
}

variable "data" {
  description = "A folder on each node, for the socket and for what outlasts the job"
  default     = "/var/lib/sandpool-node"
}

variable "store" {
  description = "Where nodes share checkpoints: https://HOST/BUCKET, or empty for nowhere"
  default     = ""
}

variable "previews" {
  description = "A domain under which *.NODE leads to each node, for preview URLs. Empty leaves them under localhost."
  default     = ""
}

variable "port" {
  description = "0 lets Nomad choose"
  default     = 7070
}

variable "memory" {
  description = "MiB for the daemon and all its sandboxes"
  default     = 8192
}

variable "cpu" {
  description = "MHz reserved for them; they may use more"
  default     = 2000
}

job "sandpool" {
  type = "system"

  update {
    max_parallel = 1
  }

  group "node" {
    network {
      port "gateway" {
        static = var.port
      }
    }

    restart {
      mode  = "delay"
      delay = "2s"
    }

    service {
      name     = "sandpool"
      provider = "nomad"
      port     = "gateway"

      check {
        name     = "ready"
        type     = "http"
        protocol = "https"
        path     = "/ready"
        interval = "5s"
        timeout  = "3s"

        # It asks this node alone, and sends no key.
        tls_skip_verify = true
      }
    }

    task "daemon" {
      driver = "raw_exec"

      # For moving detached sandboxes to disk. The client's max_kill_timeout must allow as much.
      kill_timeout = "10m"

      env {
        SANDPOOL_SOCKET = "${var.data}/sandpool.sock"
      }

      config {
        command = var.daemon
        args = [
          "--config", "${var.settings}/node.toml",
          "--state-dir", "${var.data}/state",
          "--cache-dir", "${var.data}/cache",
          "--restart-on-crash", # Nomad would end the sandboxes with the task
        ]
      }

      resources {
        cpu    = var.cpu
        memory = var.memory
      }
    }

    task "gateway" {
      driver       = "raw_exec"
      kill_timeout = "10s"

      # For the action too, in whose arguments Nomad fills in no node's attributes.
      env {
        SANDPOOL_SOCKET = "${var.data}/sandpool.sock"

        # Checkpoints pass through here, and /tmp may be memory.
        TMPDIR = "${NOMAD_TASK_DIR}"
      }

      config {
        command = var.gateway
        args = concat([
          "--cluster",
          "--keys", "${var.settings}/keys.toml",
          "--tls-cert", "${var.settings}/cert.pem",
          "--tls-key", "${var.settings}/key.pem",
          "--host", "${NOMAD_IP_gateway}",
          "--port", "${NOMAD_PORT_gateway}",
          ],
          var.store == "" ? [] : ["--store", var.store],
          var.previews == "" ? [] : ["--preview-url", "https://*.${node.unique.name}.${var.previews}:${NOMAD_PORT_gateway}"],
        )
      }

      # The store's AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION.
      template {
        destination = "secrets/store.env"
        env         = true
        data        = <<-END
          {{ if nomadVarExists "nomad/jobs/sandpool" }}{{ with nomadVar "nomad/jobs/sandpool" }}{{ range .Tuples }}
          {{ .K }}={{ .V | toJSON }}
          {{ end }}{{ end }}{{ end }}
        END
      }

      resources {
        cpu    = 200
        memory = 1024
      }

      # Nomad starts an action in its task's cgroup. With cgroup v2 the daemon's can hold no process, as it hands its
      # controllers down to the sandboxes.
      action "drain" {
        command = var.cli
        args    = ["drain", "--wait", "1h"]
      }
    }
  }
}
